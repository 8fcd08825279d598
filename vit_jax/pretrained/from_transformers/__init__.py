"""Models as Hugging Face's transformers stores them. Each architecture has a reader."""

from vit_jax.models.card import ImageCard
from vit_jax.pretrained.from_transformers import convnext, dino, processor, resnet, siglip, vit
from vit_jax.pretrained.imported import Imported, Json, task_for
from vit_jax.pretrained.tensors import Transfer
from vit_jax.system.errors import UserError

_READERS = {
    "vit": vit.read,
    "dinov2": vit.read,
    "dinov2_with_registers": dino.read_v2,
    "dinov3_vit": dino.read_v3,
    "siglip": siglip.read,
    "siglip_vision_model": siglip.read,
    "resnet": resnet.read,
    "convnext": convnext.read,
    "convnextv2": convnext.read,
}


def require_supported(config: Json, origin: str) -> None:
    if (kind := config["model_type"]) not in _READERS:
        raise UserError(
            f"{origin} is a {kind}. From transformers, these are supported: {', '.join(_READERS)}."
        )
    options = ["downsample_in_first_stage", "downsample_in_bottleneck"]
    for option in options + ["use_swiglu_ffn"] * (kind == "dinov2"):
        if config.get(option):
            raise UserError(f"{origin} uses {option}, which is not supported.")


def convert(config: Json, settings: Json, weights: Transfer) -> Imported:
    """`settings` are the image processor's."""
    kind = config["model_type"]
    weights.remove_prefix(f"{kind}.")
    head, names = "classifier.1" if kind == "resnet" else "classifier", ()
    if has_head := f"{head}.weight" in weights:
        labels, count = config.get("id2label", {}), weights.shape(f"{head}.weight")[0]
        names = tuple(labels.get(str(n), f"LABEL_{n}") for n in range(count))  # type: ignore[assignment]
        weights.linear(head, "head")
    model, size = _READERS[kind](config, weights, has_head)
    task = task_for(len(names), config.get("problem_type") == "multi_label_classification")
    card = ImageCard(model, names, processor.read(settings, config, weights.origin), task)
    return Imported(weights.origin, card, weights.finish(), size)
