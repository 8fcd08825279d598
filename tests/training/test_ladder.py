"""The three rungs of fine-tuning: a probe that may read earlier blocks, LoRA, and every layer."""

import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import vit_jax
from tests.helpers import (
    ROOT,
    assert_close,
    assert_identical,
    card_for,
    recipe_for,
    runner_for,
    write_photo,
)
from vit_jax.config.loading import freeze
from vit_jax.config.schema import Config, FinetuneConfig
from vit_jax.data import catalog
from vit_jax.models.tracing import count_flops
from vit_jax.models.vit import ViTConfig
from vit_jax.storage import features
from vit_jax.storage.formats import by_path
from vit_jax.tasks.task import image_task
from vit_jax.training import images, lora
from vit_jax.training.builder import Builder
from vit_jax.training.feeds import ImageSchedule
from vit_jax.training.gradient_descent import Trainer
from vit_jax.training.selection import Pooling, Selection

DINO = ROOT / "tests" / "pretrained" / "stored" / "dinov2-headless"


def config_for(preset, dataset, **fields):
    config = vit_jax.load_config(f"finetune:{preset}")
    config.update(dataset=str(dataset), pretrained=str(DINO), report=False, dtype="float32")
    config.update(batch=8, total_steps=4, checkpoint_every=2, **fields)
    config.augment.keep_labels = False
    config.finetune.update(lora_rank=2, lora_layers=1)
    return config


def backbone(model):
    return by_path(jax.device_get(vit_jax.load(model).variables["params"]["backbone"]))


def test_the_wrapper_takes_the_steps_of_lora_as_the_paper_writes_it():
    random = np.random.default_rng(0)
    x, y, kernel = (random.standard_normal(s, np.float32) for s in ((9, 6), (9, 2, 3), (6, 2, 3)))
    params = {"query": {"kernel": kernel}, "head": {"bias": np.zeros(3, np.float32)}}
    optimizer = lora.with_adapters(optax.adam(0.1), lambda path: path[0] == "query", 2, 6.0, 0)
    state = optimizer.init(params)
    plain = [state.adapters["query"][n]["kernel"] for n in ("lora_a", "lora_b")] + [jnp.zeros(3)]

    def loss(params):
        outputs = jnp.tensordot(x, params["query"]["kernel"], 1) + params["head"]["bias"]
        return jnp.square(outputs - y).mean()

    def plain_loss(a, b, bias):  # h = W x + (alpha / r) B A x
        return jnp.square(
            (x @ kernel.reshape(6, 6) + 3 * x @ a @ b).reshape(y.shape) + bias - y
        ).mean()

    @jax.jit
    def both_step(params, state, plain, moments):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        steps, moments = optax.adam(0.1).update(jax.grad(lambda p: plain_loss(*p))(plain), moments)
        return (
            optax.apply_updates(params, updates),
            state,
            optax.apply_updates(plain, steps),
            moments,
        )

    carried = params, state, plain, optax.adam(0.1).init(plain)
    for _ in range(5):
        carried = both_step(*carried)
    params, _, (a, b, bias), _ = carried
    assert_close(params["query"]["kernel"], kernel + 3 * (a @ b).reshape(6, 2, 3), 1e-5)
    assert_close(params["head"]["bias"], bias, 1e-5)


@pytest.fixture(scope="module")
def adapted(colours, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("lora")
    return workdir, vit_jax.train(config_for("lora", colours, base_lr=1e-3), workdir)


def test_lora_changes_the_last_queries_and_values_by_its_rank_alone(adapted):
    before, after = backbone(DINO), backbone(adapted[0])
    changes = {k: after[k] - x for k, x in before.items() if not np.array_equal(x, after[k])}
    assert set(changes) == {f"encoder.block1.attention.{x}.kernel" for x in ("query", "value")}
    assert {np.linalg.matrix_rank(x, 1e-4 * abs(x).max()) for x in changes.values()} == {2}
    assert adapted[1]["val_accuracy"] >= adapted[1]["probe_val_accuracy"]
    record = json.loads((adapted[0] / "checkpoints/4/record/metadata").read_text())["arrays"]
    with_moments = [name for name in record["opt_state"] if "backbone" in name]
    assert with_moments and all("lora_" in name for name in with_moments)


def test_the_steps_leave_a_soft_head_alone_and_the_last_gets_a_new_one(adapted, colours):
    halfway, last = (vit_jax.load(adapted[0] / "checkpoints" / n) for n in "24")
    photos, head = sorted(colours.glob("*/*.png")), halfway.variables["params"]["head"]
    before = vit_jax.load(DINO).features(photos)
    if len(head["kernel"]) > before.shape[1]:  # the probe has chosen the mean patch too
        before = np.hstack([before, vit_jax.load(DINO).tokens(photos).mean(axis=(1, 2))])
    logits = np.sort(before @ np.asarray(head["kernel"][: before.shape[1]]) + head["bias"])
    assert np.median(logits[:, -1] - logits[:, -2]) == pytest.approx(4, abs=0.2)
    assert "kept_probe" not in adapted[1]
    assert not np.allclose(last.variables["params"]["head"]["kernel"], head["kernel"])
    assert last.predict(photos).argmax(1).tolist() == [n // 12 for n in range(36)]


@pytest.mark.parametrize(("side", "read_at"), [(12, 24), (13, 32)])
def test_small_photos_are_read_at_a_smaller_size(side, read_at, tmp_path, monkeypatch):
    monkeypatch.setitem(images._SIDES_FOR_SMALL_PHOTOS, str(DINO), 24)
    for n in range(24):
        write_photo(tmp_path / "ab"[n % 2] / f"{n}.png", n, size=(side, side))
    config = freeze(config_for("default", tmp_path, find_groups=False))
    setup, dataset = Builder(config).setup, catalog.open_dataset(config.dataset, config)
    assert setup.card.image_size == (read_at, read_at)
    for_audit = images.set_up(config, dataset, setup.splits, None, may_shrink=False)
    assert for_audit.card.image_size == (32, 32)


def test_lora_resumes_exactly(adapted, colours, tmp_path):
    run = shutil.copytree(adapted[0], tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "4")
    vit_jax.train(config_for("lora", colours, base_lr=1e-3), run)
    assert_identical(*(vit_jax.load(x).variables for x in (run, adapted[0])))


def test_the_blocks_below_the_adapters_get_no_backward_pass():
    def step_flops(depth):
        config = Config(pretrained="any", finetune=FinetuneConfig(lora=True, lora_layers=1))
        card = card_for(ViTConfig(8, depth, 2, pool="average"))
        runner = runner_for(card, plain=True)
        trainer = Trainer(config, runner, recipe_for(runner), 1)
        batch = ImageSchedule(config, card, 1).largest_batch()
        return count_flops(trainer.step, trainer.shapes, batch), card.flops(*card.example())

    (shallow, forward), (deep, more_forward) = step_flops(1), step_flops(3)
    assert deep - shallow == Config().batch * (more_forward - forward)


def test_no_rung_ends_below_the_one_under_it(colours, tmp_path, capsys):
    config = config_for("full", colours, base_lr=30.0, grad_norm_clip=None)
    config.finetune.update(earlier_blocks=False, head="probe")  # a new head would mend the ruin
    result, log = vit_jax.train(config, tmp_path / "full"), capsys.readouterr().err
    assert result["kept_lora"] and "keeps the LoRA model's weights" in log
    assert result["finetuned_val_accuracy"] < result["val_accuracy"] == result["lora_val_accuracy"]
    assert result["lora_val_accuracy"] == result["probe_val_accuracy"] == 1
    assert_identical(*(vit_jax.load(tmp_path / x).variables for x in ("full", "full/lora")))


def test_an_own_model_adapts_its_backbone_and_trains_its_new_layers(colours, tmp_path):
    class Net(nn.Module):
        backbone: nn.Module

        @nn.compact
        def __call__(self, images, train):
            return nn.Dense(3)(nn.tanh(nn.Dense(4)(self.backbone(images, train=train).pooled)))

    config, model = config_for("lora", colours, pretrained=None), Net(vit_jax.create_model(DINO))
    vit_jax.train(config, tmp_path / "run", model=model)
    early, late = (
        by_path(vit_jax.load(tmp_path / "run" / "checkpoints" / n, model=model).variables["params"])
        for n in "24"
    )
    changed = {name.split(".")[-2] for name in early if (early[name] != late[name]).any()}
    assert changed == {"query", "value", "Dense_0", "Dense_1"}
    with pytest.raises(vit_jax.UserError, match="no pretrained layer to adapt"):
        vit_jax.train(config, tmp_path / "no", model=Net(vit_jax.frozen(model.backbone)))


def test_plan_times_each_rung(colours, cli):
    flags = f"--config.dataset={colours}", f"--config.pretrained={DINO}"
    seconds = json.loads(cli("plan", "--config=finetune", *flags, "--json")[1])["ladder_seconds"]
    assert 0 < seconds["probe"] < seconds["lora"] < seconds["full"]


@pytest.mark.parametrize("is_in_earlier", [True, False])
def test_earlier_blocks_are_read_only_where_they_help(is_in_earlier):
    random, labels = np.random.default_rng(0), np.arange(600) % 3
    last, earlier = random.standard_normal((600, 8)), random.standard_normal((600, 60))
    signal = earlier if is_in_earlier else last
    signal[:, :3] += 3 * np.eye(3)[labels]
    values = np.hstack([last, 5 + 0.01 * earlier]).astype(np.float32)  # they vary little
    task = image_task(card_for(ViTConfig(8, 1, 2), classes=3))
    poolings = {"last": Pooling(8), "all": Pooling(68, 60)}
    selection = Selection(task, values[:300], labels[:300], poolings)
    chosen = selection.best(selection.candidates(np.arange(300) // 100))
    assert chosen.pooling == ("all" if is_in_earlier else "last")
    assert np.mean(selection.fit(chosen).logits(values[300:]).argmax(1) == labels[300:]) > 0.9


def test_a_head_on_earlier_blocks_predicts_and_exports_as_it_was_fitted(
    colours, tmp_path, monkeypatch
):
    monkeypatch.setattr(Selection, "best", lambda self, candidates: candidates[-3])
    result = vit_jax.train(config_for("default", colours), tmp_path / "run")
    model, photos = vit_jax.load(tmp_path / "run"), sorted(colours.glob("*/*.png"))
    tokens = model.tokens(photos, block=1).astype(float)
    tokens = (tokens - tokens.mean(-1, keepdims=True)) / tokens.std(-1, keepdims=True)
    expected = np.hstack([tokens.mean(axis=(1, 2)), tokens.std(axis=(1, 2))])
    assert_close(model.features(photos)[:, 16:], expected, 1e-3)
    assert result["test_accuracy"] == 1
    assert model.predict(photos).argmax(1).tolist() == [n // 12 for n in range(36)]
    assert vit_jax.train(config_for("default", colours), tmp_path / "run") == result
    vit_jax.export(model, tmp_path / "model.onnx")
    assert_close(vit_jax.load(tmp_path / "model.onnx").predict(photos), model.predict(photos))
    with pytest.raises(vit_jax.UserError, match="earlier_blocks=false"):
        vit_jax.export(model, tmp_path / "folder", format="transformers")


def test_the_feature_cache_stays_within_its_size(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(features, "MOST_BYTES", 200_000)
    card, random = card_for(ViTConfig(8, 1, 2)), np.random.default_rng(0)
    for model in range(2):
        cache = features.FeatureCache(card, {"params": {"backbone": np.full(1, model)}}, "float32")
        for pixels in random.integers(0, 256, (20, 4, 8, 8, 3), np.uint8):
            found = cache.features(pixels, lambda x: np.tile(x.reshape(4, -1), 6))
            assert np.array_equal(found[:, :192], pixels.reshape(4, -1))
        cache.close()
    (kept,) = tmp_path.rglob("*.sqlite")
    assert 100_000 < kept.stat().st_size <= 200_000
