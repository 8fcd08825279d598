"""`model.json`: all that weights need beside them to be used."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from vit_jax.config.models import ModelConfig, TranslatorConfig
from vit_jax.config.parsing import parse
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.source import checksum
from vit_jax.data.text.vocabulary import Vocabulary
from vit_jax.models.kernels import Kernels
from vit_jax.models.network import Network
from vit_jax.models.translator import Translator
from vit_jax.storage.checkpoints import Damaged, Tree, require_version
from vit_jax.system import files
from vit_jax.system.errors import UserError

FORMAT_VERSION = 1
_PLAIN = Kernels()
_VOCABULARY = "vocabulary.model"


class _Card:
    model: Any

    @property
    def family(self) -> str:
        return {"vit": "ViT", "resnet": "ResNet", "translator": "Transformer"}[self.model.kind]

    def shapes(self) -> Tree:
        """The network's variables, as shapes without values."""
        return _shapes(self)

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes()["params"]))


@dataclasses.dataclass(frozen=True)
class ModelCard(_Card):
    model: ModelConfig
    class_names: tuple[str, ...]
    preprocessing: Preprocessing

    @property
    def image_size(self) -> tuple[int, int]:
        return self.preprocessing.height, self.preprocessing.width

    @property
    def outputs(self) -> str:
        return f"{len(self.class_names):,} classes"

    def network(self, kernels: Kernels = _PLAIN) -> Network:
        return Network(self.model, len(self.class_names), self.image_size, kernels)

    def initialize(self, key: jax.Array) -> Tree:
        return self.network().init(key, jnp.zeros((1, *self.preprocessing.shape)))

    def write(self, folder: epath.Path) -> None:
        _write(folder, dataclasses.asdict(self))


@dataclasses.dataclass(frozen=True)
class TextCard(_Card):
    model: TranslatorConfig
    vocabulary: Vocabulary

    @property
    def outputs(self) -> str:
        return f"{len(self.vocabulary):,} subwords"

    def network(self, kernels: Kernels = _PLAIN) -> Translator:
        return Translator(self.model, len(self.vocabulary), kernels)

    def initialize(self, key: jax.Array) -> Tree:
        return self.network().init(key, *jnp.ones((2, 1, 2), jnp.int32))

    def write(self, folder: epath.Path) -> None:
        with files.atomic_write(folder / _VOCABULARY) as file:
            file.write(self.vocabulary.content)
        crc32 = checksum(self.vocabulary.content)
        _write(folder, {"model": dataclasses.asdict(self.model), "vocabulary_crc32": crc32})


Card = ModelCard | TextCard


def read_card(folder: epath.Path) -> Card:
    path = folder / "model.json"
    record = files.read_json(path)
    require_version(record, FORMAT_VERSION, path)
    del record["format_version"]
    if "vocabulary_crc32" not in record:
        return parse(ModelCard, record, f"{path}: card")
    file = folder / _VOCABULARY
    if not file.exists() or checksum(content := file.read_bytes()) != record["vocabulary_crc32"]:
        raise Damaged(f"{file} is missing or damaged. Restore it from a copy.")
    model = parse(TranslatorConfig, record.get("model"), f"{path}: card.model")
    return TextCard(model, Vocabulary(content))


def for_images(card: Card, origin: object) -> ModelCard:
    if not isinstance(card, ModelCard):
        raise UserError(
            f"{origin} is a translation model, and this needs an image model. It works with the "
            "commands translate, evaluate and attention."
        )
    return card


def _write(folder: epath.Path, fields: dict[str, Any]) -> None:
    files.write_json(folder / "model.json", {"format_version": FORMAT_VERSION, **fields})


@functools.lru_cache(maxsize=8)
def _shapes(card: Card) -> Tree:
    return jax.eval_shape(lambda: card.initialize(jax.random.key(0)))
