"""`model.json`: all that weights need beside them to be used."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from etils import epath

from vit_jax import files
from vit_jax.config.models import ModelConfig
from vit_jax.config.parsing import parse
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.models.kernels import Kernels
from vit_jax.models.network import Network
from vit_jax.storage.checkpoints import Tree, require_version

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class ModelCard:
    model: ModelConfig
    class_names: tuple[str, ...]
    preprocessing: Preprocessing

    @property
    def family(self) -> str:
        return {"vit": "ViT", "resnet": "ResNet"}[self.model.kind]

    @property
    def image_size(self) -> tuple[int, int]:
        return self.preprocessing.height, self.preprocessing.width

    def network(self, kernels: Kernels = Kernels()) -> Network:  # noqa: B008 (it is frozen)
        return Network(self.model, len(self.class_names), self.image_size, kernels)

    def shapes(self) -> Tree:
        """The network's variables, as shapes without values."""
        return _shapes(self)

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes()["params"]))

    def write(self, folder: epath.Path) -> None:
        record = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        files.write_json(folder / "model.json", record)

    @classmethod
    def read(cls, folder: epath.Path) -> "ModelCard":
        path = folder / "model.json"
        record = files.read_json(path)
        require_version(record, FORMAT_VERSION, path)
        del record["format_version"]
        return parse(cls, record, f"{path}: card")


@functools.lru_cache(maxsize=8)
def _shapes(card: ModelCard) -> Tree:
    image = jax.ShapeDtypeStruct((1, *card.preprocessing.shape), jnp.float32)
    return jax.eval_shape(lambda x: card.network().init(jax.random.key(0), x), image)
