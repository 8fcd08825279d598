"""The commands `check-data` and `audit`, which look at a dataset before training."""

import collections
import contextlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl

from vit_jax.audit import labels, writing
from vit_jax.audit.pictures import ISSUES, Flag, Pictures, worst_first
from vit_jax.config.loading import freeze, load_config
from vit_jax.config.schema import READING_FIELDS, Config
from vit_jax.data import catalog
from vit_jax.data.discovery import names
from vit_jax.data.discovery.listing import Refusal
from vit_jax.data.labels import format_for
from vit_jax.data.photos.collection import Collection, PhotoSource
from vit_jax.data.photos.findings import Finding, findings
from vit_jax.data.source import Dataset, Splits, sliced
from vit_jax.data.splits import divide
from vit_jax.predict.runner import FrozenBackbone
from vit_jax.system import files, parallel, runtime, terminal
from vit_jax.system.errors import UserError, suggestion
from vit_jax.tasks.task import ImageTask, image_task
from vit_jax.training import images
from vit_jax.training.selection import Pooling, poolings_of

Report = dict[str, Any]

_FIELDS = (
    *READING_FIELDS,
    "task",
    "intensity_range",
    "pretrained",
    "image_size",
    "resize",
    "dtype",
)

log = logging.getLogger(__name__)


def check_data(
    path: str, as_json: bool = False, overrides: Mapping[str, str] | None = None
) -> None:
    """Prints how training would read and split a dataset, and the faults in it.

    If the data is refused, what was found until then is still printed, since it may explain why.
    """
    report: Report = {
        "path": path,
        "error": None,
        "task": None,
        "reading": [],
        "intensity_range": None,
    }
    report |= {"classes": [], "counts": {}, "images": [], "left_out": [], "findings": []}
    try:
        _check(path, overrides or {}, report)
    except (UserError, OSError) as error:
        report["error"] = str(error)
        raise
    finally:
        if report["images"] or report["error"]:
            print(_as_json(report) if as_json else _as_text(report), end="")


def _check(path: str, overrides: Mapping[str, str], report: Report) -> None:
    """Reads and divides the data exactly as training does, and fills in the report."""
    root = Path(path).expanduser().resolve()
    config = freeze({}, {**overrides, "dataset": str(root)})
    if not root.exists():
        raise Refusal(f"{path} does not exist. Give a folder of photos, or a table.")
    collection = catalog.collect(root, config)
    report["intensity_range"] = levels = catalog.intensity_range(collection, config)
    bands = catalog.kept_bands(collection.bands, config)
    report["reading"] = catalog.description(collection, levels, bands)
    report["task"] = collection.label_format.task
    report["classes"] = list(collection.class_numbers)
    report["left_out"] = [{"path": p, "reason": why} for p, why, _ in collection.listing.left_out]
    report["findings"] = findings(collection, levels)
    dataset = collection.dataset()
    with terminal.quiet():  # the findings name what is in two splits
        report |= _contents(dataset, divide(dataset, config))
    if len(dataset.split_names) < 3:
        report["reading"].append(
            "The splits that the data lacks are held out of its training images."
        )


def _contents(dataset: Dataset, splits: Splits) -> Report:
    images, counts, classes = [], {}, dataset.class_names
    form = dataset.label_format
    for split, source in vars(splits).items():
        paths, labels = source.read(np.arange(len(source)))
        groups = [source.collection.groups[n] for n in source.numbers]
        for path, label, group in sorted(zip(paths, labels.tolist(), groups, strict=True)):
            images.append(
                {"path": path, **form.decode(label, classes), "split": split, "group": group}
            )
        counts[split] = dict(zip(classes, form.counts(labels, classes).tolist(), strict=True))
    return {"images": images, "counts": counts}


def _as_json(report: Report) -> str:
    found: list[Finding] = report["findings"]
    return json.dumps(report | {"findings": [finding._asdict() for finding in found]}) + "\n"


def _as_text(report: Report) -> str:
    parts = ["\n".join(report["reading"])] if report["reading"] else []
    if counts := report["counts"]:
        rows = [[name, *(f"{c[name]:,}" for c in counts.values())] for name in report["classes"]]
        sizes = collections.Counter(image["split"] for image in report["images"])
        totals = ["all", *(f"{sizes[split]:,}" for split in counts)]
        noun = format_for(report["task"]).nouns[0]
        parts.append(terminal.table([[noun, *counts], *rows, totals]))
    parts += [finding.text() for finding in report["findings"]]
    if not report["findings"] and not report["error"]:
        parts.append("Nothing is left out, blank or in two splits, and no class is rare.")
    return "\n".join(f"{part}\n" for part in parts)


def audit(path: str, out: str, overrides: Mapping[str, str]) -> None:
    for name in overrides.keys() - _FIELDS:
        raise UserError(f"audit takes no --config.{name}. {suggestion(name, _FIELDS)}")
    root, folder = Path(path).expanduser().resolve(), files.resolve(out)
    config = freeze(load_config("finetune"), {**overrides, "dataset": str(root)})
    if not root.exists():
        raise Refusal(f"{path} does not exist. Give a folder of photos, or a table.")
    if folder.exists() and not folder.is_dir():
        raise Refusal(f"{out} is a file. Give a folder as --out.")
    writing.require_replaceable(folder)
    runtime.configure()
    task, pictures = _with_features(root, config)
    with threadpoolctl.threadpool_limits(1):  # on a busy machine, BLAS threads only spin
        flags = worst_first([*pictures.flags(), *_wrong_labels(task, pictures)])
    writing.write(folder, flags, pictures)
    counts = collections.Counter(flag.issue for flag in flags if flag.suggestion != "keep")
    print(terminal.table([[ISSUES[issue][0], f"{counts[issue]:,}"] for issue in ISSUES]))
    log.info(f"Wrote {out.rstrip('/')}/{writing.TABLE} and {writing.PAGE} beside it.")


def _with_features(root: Path, config: Config) -> tuple[ImageTask, Pictures]:
    """Returns the task, and the pictures with their features from the pretrained model.

    All splits are taken as one, so data that training would refuse can still be audited.
    """
    collection = catalog.collect(root, config)
    levels = catalog.intensity_range(collection, config)
    bands = catalog.kept_bands(collection.bands, config)
    log.info("\n".join(catalog.description(collection, levels, bands)))
    source = PhotoSource(collection, np.arange(len(collection.entries)))
    dataset = Dataset(
        tuple(collection.class_numbers), None, (), sliced({}), levels, collection.label_format
    )
    mesh = parallel.make_mesh()
    with terminal.quiet():
        setup = images.set_up(
            config, dataset, Splits(source, source, source), None, may_shrink=False
        )
    runner = FrozenBackbone(setup.card, mesh, config.dtype).for_training()
    width = max(pooling.width for pooling in _poolings(setup.card).values())
    features = runner.features(setup.initialize(parallel.replicated(mesh)), source, width)
    return image_task(setup.card), Pictures(
        collection, features, levels, _splits(collection, config)
    )


def _poolings(card: Any) -> dict[str, Pooling]:
    """Returns the poolings of the last block, for which the audit's thresholds were chosen."""
    return poolings_of({name: x for name, x in card.poolings().items() if not x.earlier_blocks})


def _splits(collection: Collection, config: Config) -> np.ndarray:
    """Returns the number of each photo's split: the data's own, or the one that training draws."""
    numbers = np.array([names.SPLITS.index(entry.split or "train") for entry in collection.entries])
    with contextlib.suppress(UserError), terminal.quiet():
        splits = divide(collection.dataset(), config)
        for number, source in enumerate(vars(splits).values()):
            numbers[source.numbers] = number
    return numbers


def _wrong_labels(task: ImageTask, pictures: Pictures) -> list[Flag]:
    numbers = np.flatnonzero(~pictures.is_blank)
    given = pictures.collection.labels[numbers]
    if len(np.unique(given, axis=0)) < 2:
        return []
    features, groups = pictures.features[numbers], pictures.groups[numbers]
    found = labels.wrong_labels(task, features, given, groups, _poolings(task.card))
    return [pictures.flag(numbers[n], "label", score, better) for n, score, better in found]
