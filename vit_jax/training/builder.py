"""The builder turns a config and the user's arguments into the parts of a run.

Those parts are the data, a model, a way to fit it, and an evaluator. For gradient descent, the way
to fit is an objective, an optimizer and a feed of batches.
"""

import contextlib
import dataclasses
import functools
import logging
from types import ModuleType
from typing import Any

from jax.sharding import Mesh

from vit_jax.config.loading import with_fields
from vit_jax.config.schema import Config
from vit_jax.data import catalog, label_preserving
from vit_jax.data.discovery import names
from vit_jax.data.photos.manifest import Manifest
from vit_jax.data.source import Dataset
from vit_jax.data.splits import divide
from vit_jax.models.card import Card, ImageCard
from vit_jax.predict.model import with_task_of
from vit_jax.storage.run import Inputs, Run
from vit_jax.system import hosts, parallel, terminal
from vit_jax.system.errors import UserError
from vit_jax.training import anomaly, images, ladder, parents, segmentation, text
from vit_jax.training.distillation import Distillation, Teacher
from vit_jax.training.feeds import Setup
from vit_jax.training.gradient_descent import GradientDescent, Trainer, with_optimizer
from vit_jax.training.lifecycle import Job
from vit_jax.training.probe import LinearProbe
from vit_jax.training.refitting import Refitter
from vit_jax.training.user_code import NO_USER_CODE, UserCode

# The tasks that need other data and another step than images.py gives.
_MODALITIES = {"segmentation": segmentation, "anomaly": anomaly}
_PROBES: dict[str, Any] = {"anomaly": anomaly.MemoryBank}  # in place of the linear probe

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Trial:
    """Marks a run as one trial of a sweep. A trial is validated, but not tested."""

    # The number of evenly spaced validations, which take the place of `config.eval_every`.
    validations: int | None = None


@dataclasses.dataclass
class Builder:
    """Builds the parts of a run. Each is built on first use, from the parts that it needs.

    Attributes:
      given: the config, as `parents.resolved` returns it.
      run: the workdir, which may hold the run that is to be resumed.
      earlier: the manifest of an earlier run, whose splits a new one is to keep.
    """

    given: Config
    run: Run | None = None
    user: UserCode = NO_USER_CODE
    earlier: Manifest | None = None
    trial: Trial | None = None

    def __post_init__(self) -> None:
        self.config = self.run.resumed(self.given) if self.run else self.given
        self.user = self.user.with_code_of(self.given)
        self.modality: ModuleType = (
            text if self.config.model.languages else _MODALITIES.get(self.config.task, images)
        )
        self.extended = parents.extended_run(self.config, self.run)
        origin = self.extended or self.run
        # `origin` is the run whose card, splits and precision are kept. A new run has none.
        self.origin = origin if origin and origin.has_begun() else None
        self.record = self.origin.record() if self.origin else {}

    def job(self) -> Job:
        config, setup = self.config, self.setup
        if (self.trial or config.patience) and not len(setup.splits.val):
            raise UserError("There is no validation split to choose by. Raise config.val_fraction.")
        method = self.probe if self.probe and config.finetune.probe else self.gradient_descent
        runner, distillation = self.runner, self.distillation
        more_tests: list[Any] = [self.probe.cross_validate] if method is self.probe else []
        if distillation:
            more_tests.append(functools.partial(distillation.comparison, runner))
        inputs = Inputs(
            data=setup.splits.fingerprints()
            | (distillation.fingerprints() if distillation else {}),
            code=self.code,
            precision=runner.execution.precision,
            augmentations_off=self.augmentations_off,
            keeps_leaks=self.record.get("keeps_leaks", False),
        )
        photos = distillation.photos if distillation else setup.splits.train
        job = Job(
            self.given,
            inputs,
            setup.splits,
            Manifest.of(setup.splits, self.inherited_manifest),
            parents.trained_on(config, photos),
            method,
            method.evaluator,
            is_tested=not self.trial,
            more_tests=more_tests,
        )
        if self.extended:
            parents.require_continuation(self.extended, job)
        return job

    # The data and the model.

    @functools.cached_property
    def setup(self) -> Setup:
        """Opens and divides the data, and describes the model for it."""
        config, teacher, stored = self.config, self.teacher, self.stored_card
        card = teacher.evaluator.runner.card if teacher else stored
        dataset = _open_dataset(with_task_of(card, config), self.user.data)
        if teacher:
            teacher.outputs_for(dataset.class_names)
        manifest = (self.origin and self.origin.manifest()) or self.inherited_manifest
        splits = divide(dataset, config, manifest, self.record.get("keeps_leaks", False))
        if not len(splits.train) or not len(splits.test):
            raise UserError(
                "The photos keep the splits that an earlier run gave them, which leaves none for "
                f"{'testing' if len(splits.train) else 'training'}. Add new photos."
            )
        return self.modality.set_up(config, dataset, splits, stored)

    @functools.cached_property
    def inherited_manifest(self) -> Manifest | None:
        return self.earlier or parents.inherited_manifest(self.config, self.extended)

    @functools.cached_property
    def stored_card(self) -> Card | None:
        with contextlib.suppress(UserError):  # claiming the run rebuilds or refuses a damaged card
            return self.origin.card() if self.origin else None
        return None

    @functools.cached_property
    def card(self) -> Card:
        return self.probe.card if self.probe else self.setup.card

    @functools.cached_property
    def code(self) -> dict[str, str]:
        return self.user.fingerprints(self.card, self.config, self.setup.splits.train, self.run)

    @functools.cached_property
    def mesh(self) -> Mesh:
        config = self.config
        if config.finetune.probe and hosts.are_several():
            raise UserError("config.finetune.probe runs on one host. Start a single process.")
        return parallel.make_mesh(
            None if config.finetune.probe else config.batch // config.accum_steps
        )

    @property
    def dtype(self) -> str:
        """The precision to train in. Where the hardware decides, a run keeps its first choice."""
        dtype = self.config.dtype
        return self.record.get("precision", dtype) if dtype in ("auto", "int8") else dtype

    @functools.cached_property
    def runner(self) -> Any:
        if self.probe and self.config.finetune.probe:
            return self.probe.runner
        self.code  # noqa: B018 (tracing the user's code explains what would otherwise fail below)
        runner = self.modality.runner(self.config, self.card, self.mesh, self.dtype, self.user)
        if self.probe:  # a batch's own statistics would change the features under the head
            runner.execution = dataclasses.replace(runner.execution, fixed_statistics=True)
        return runner

    # The ways to fit.

    @functools.cached_property
    def probe(self) -> LinearProbe | None:
        """The linear probe, if it is the whole run or initialises a fine-tune's new head."""
        finetune = self.config.finetune
        starts_head = (
            self.setup.has_new_head and finetune.head != "zero" and not hosts.are_several()
        )
        if not (finetune.probe or starts_head):
            return None
        if self.run:
            self.run.require_free()
        kind = _PROBES.get(self.config.task, LinearProbe)
        return kind(self.config, self.setup, self.mesh, self.dtype, not self.stored_card)

    @functools.cached_property
    def gradient_descent(self) -> GradientDescent:
        config = with_fields(self.config, label_preserving.turned_off(self.augmentations_off))
        splits, runner, user, refitter = self.setup.splits, self.runner, self.user, self.refitter
        if config.finetune.head == "refit" and not refitter:  # so the steps must train it
            config = with_fields(config, {"finetune.head": "probe"})
        recipe = self.modality.recipe(config, runner, splits.train, user)
        if self.distillation:
            recipe, feed = self.distillation.wrap(recipe), self.distillation.feed(config, self.mesh)
        else:
            setup = dataclasses.replace(self.setup, card=self.card)
            if self.run_below:  # cached tokens must come from the backbone that the run starts with
                setup = dataclasses.replace(setup, initialize=self.run_below.placed)
            feed = self.modality.feed(config, setup, self.mesh)
        if self.record.get("charges_optimizer", True):
            feed = with_optimizer(feed, config, self.card)
        eval_every = config.eval_every
        if self.trial and self.trial.validations and not config.patience:
            eval_every = -(-feed.total_steps // self.trial.validations)
        return GradientDescent(
            Trainer(config, runner, recipe, feed.total_steps),
            feed,
            self.setup.initialize,
            # The probe's runner caches features, so that the run's ending computes each only once.
            self.modality.evaluator(config, refitter.runner if refitter else runner, user),
            splits.val,
            eval_every,
            # By default, the user's own code keeps the very weights that training gave it.
            calibrates=not user.decides_the_weights
            if config.calibrate is None
            else config.calibrate,
            below=self.run_below or self.probe,
            keeps_start=not user.decides_the_weights,
            refitter=refitter,
        )

    @property
    def refitter(self) -> Refitter | None:
        """What fits the head before and after the steps, if those leave it alone."""
        finetune, has_own_loss = self.config.finetune, self.user.decides_the_weights or self.teacher
        is_wanted = finetune.head == "refit" and finetune.layers != 0 and not has_own_loss
        return self.probe.refitter() if self.probe and is_wanted else None

    @functools.cached_property
    def run_below(self) -> ladder.RunRung | None:
        """The run on the same data that this one starts from, such as LoRA before every layer."""
        is_frozen_segmenter = (
            self.config.task == "segmentation" and self.config.finetune.layers == 0
        )
        name = "lora" if self.probe or is_frozen_segmenter else "decoder"
        if not self.run or not ladder.RUNS_BELOW[name].config(self.config):
            return None
        # An extended run begins at the last checkpoint of another, whose start it shares.
        first = parents.first_of(self.run, self.config)
        config = ladder.RUNS_BELOW[name].config(
            self.given if first is self.run else first.given_config()
        )
        assert config
        lower = Builder(config, run := Run(first.folder / name), self.user)
        lower.setup, lower.probe, lower.teacher = self.setup, self.probe, self.teacher
        lower.augmentations_off = self.augmentations_off
        return ladder.RunRung(name, run, lower.job)

    @functools.cached_property
    def teacher(self) -> Teacher | None:
        return Teacher.open(self.config.teacher) if self.config.teacher else None

    @functools.cached_property
    def distillation(self) -> Distillation | None:
        if not self.teacher or not isinstance(self.card, ImageCard):
            return None
        return Distillation(self.teacher, self.config, self.card, self.setup.splits)

    @functools.cached_property
    def augmentations_off(self) -> list[str]:
        """The augmentations that are turned off because they would change this data's labels.

        A run decides this when it begins, and keeps the decision when it resumes.
        """
        config, card = self.config, self.card
        if self.origin or config.finetune.probe or not config.augment.keep_labels:
            return self.record.get("augmentations_off", [])
        if not isinstance(card, ImageCard) or not card.class_names or card.label_format.is_dense:
            return []
        model = None if hosts.are_several() else self.distillation or self.probe
        harmful = label_preserving.harmful_augmentations(
            config.augment,
            self.setup.splits.train,
            card.label_format,
            card.class_names,
            card.preprocessing,
            model.predictor() if model else None,
        )
        for field, labels in harmful.items():
            message = (
                f"{label_preserving.TITLES[field]} changes the answer for {names.some(labels)}, so "
                f"augment.{field} is off. --config.augment.keep_labels=false keeps it on."
            )
            log.info(terminal.printable(message))
        return list(harmful)


def _open_dataset(config: Config, data: Any) -> Dataset:
    if data is None and config.dataset == catalog.GIVEN_DATA:
        raise UserError("This config is of a run whose data came from Python. Pass it as data=.")
    if data is None:
        return catalog.open_dataset(config.dataset, config)
    dataset = catalog.open_given(data, config, "data")
    if "train" not in dataset.split_names:
        raise UserError("data has no train split. Give data={'train': (images, labels), ...}.")
    if len(dataset.class_names) < 2 and dataset.label_format.is_one_class:
        raise UserError("data has only one class, so any model would score 100%. Add another.")
    return dataset
