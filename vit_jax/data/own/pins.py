"""The split of each photo in a run, which later runs on the same, changed dataset keep."""

import collections
import dataclasses
from collections.abc import Iterator

import numpy as np

from vit_jax.data.own.photos import Collection, PhotoSource
from vit_jax.data.source import Splits

_ORDER = ("train", "val", "test")  # in doubt, the later one wins


@dataclasses.dataclass(frozen=True)
class Pins:
    labels: dict[str, dict[str, str | None]]  # by split, and then by the digest of a photo's file
    test_paths: list[str]  # they still tell a photo that has been edited

    @classmethod
    def of(cls, splits: Splits, earlier: "Pins | None" = None) -> "Pins | None":
        """Deleted test photos stay pinned, with the label None, in case they come back."""
        if not isinstance(splits.test, PhotoSource) or splits.test.collection.is_legacy:
            return None
        labels: dict = {name: dict(_labels(source)) for name, source in vars(splits).items()}
        paths = splits.test.read(np.arange(len(splits.test)))[0]
        if earlier:
            labels["test"] = dict.fromkeys(earlier.labels["test"]) | labels["test"]
        return cls(labels, sorted({*paths, *(earlier.test_paths if earlier else ())}))

    def present(self) -> dict[str, str]:
        """The label of each photo that the run had."""
        return {k: x for split in self.labels.values() for k, x in split.items() if x is not None}

    def apply(self, splits: Splits) -> Splits:
        """Puts known photos back into their splits. New copies and rows of a group follow them."""
        if not isinstance(splits.test, PhotoSource):
            return splits
        collection = splits.test.collection
        drawn = [(n, name) for name, part in vars(splits).items() for n in part.numbers.tolist()]
        known = self._known(collection, drawn)
        of_unit = collections.defaultdict(set)
        for (n, _), split in zip(drawn, known, strict=True):
            of_unit[collection.units[n]].update([split] if split else [])
        members = collections.defaultdict(list)
        for (n, name), split in zip(drawn, known, strict=True):
            home = split or max(of_unit[collection.units[n]] or [name], key=_ORDER.index)
            members[home].append(n)
        return Splits(*(PhotoSource(collection, collection.ordered(members[s])) for s in _ORDER))

    def _known(self, collection: Collection, drawn: list[tuple[int, str]]) -> list[str | None]:
        digests, test_paths = collection.records["digest"].astype(str).tolist(), {*self.test_paths}

        def split(n: int, today: str) -> str | None:
            found = [name for name in _ORDER if digests[n] in self.labels[name]]
            if not found:
                return "test" if collection.entries[n].path in test_paths else None
            return today if today in found else found[-1]  # a published set may have it twice

        return [split(*pair) for pair in drawn]


def _labels(source: PhotoSource) -> Iterator[tuple[str, str]]:
    digests = source.collection.records["digest"][source.numbers].astype(str).tolist()
    labels = (source.collection.entries[n].label for n in source.numbers.tolist())
    return zip(digests, labels, strict=True)
