"""Notices when the splits that a config names share examples."""

import itertools
import logging

from vit_jax.data.source import Dataset, slice_of

log = logging.getLogger(__name__)


def warn_of_overlap(dataset: Dataset, specs: dict[str, str | None]) -> None:
    """`specs` maps fields of the config to splits, such as `train[:10%]` or `train+test`."""
    named = [(field, spec) for field, spec in specs.items() if spec]
    for (field, spec), (other_field, other) in itertools.combinations(named, 2):
        parts = itertools.product(spec.split("+"), other.split("+"))
        if count := sum(_shared(dataset, *pair) for pair in parts):
            log.warning(
                f"The splits overlap: config.{field} ({spec}) and config.{other_field} ({other}) "
                f"share {count:,} examples, which flatters the score. Use separate slices, such "
                "as train[500:] and train[:500]."
            )


def _shared(dataset: Dataset, one: str, other: str) -> int:
    names = {spec.partition("[")[0].strip() for spec in (one, other)}
    if len(names) > 1:
        return 0
    length = len(dataset.split(names.pop()))
    first, second = slice_of(one, length), slice_of(other, length)
    return max(0, min(first.stop, second.stop) - max(first.start, second.start))
