"""Decodes the image files that a command is given, and goes on past the unreadable ones."""

import dataclasses
import logging
from collections.abc import Iterator

import numpy as np

from vit_jax.data.decoding import Unreadable
from vit_jax.data.preprocessing import Preprocessing, decoding_threads
from vit_jax.inference.runner import BATCH

log = logging.getLogger(__name__)


@dataclasses.dataclass
class ImageFiles:
    paths: list[str]
    failures: list[str] = dataclasses.field(default_factory=list)

    def fitted(self, preprocessing: Preprocessing) -> Iterator[tuple[list[str], np.ndarray]]:
        """Groups of paths, with their pixels."""

        def fit(path: str) -> np.ndarray | None:
            try:
                return preprocessing.fit(path)
            except Unreadable as error:
                log.warning(error)
                self.failures.append(path)
                return None

        for first in range(0, len(self.paths), 4 * BATCH):
            group = self.paths[first : first + 4 * BATCH]
            fitted = zip(group, decoding_threads().map(fit, group), strict=True)
            if readable := [(path, pixels) for path, pixels in fitted if pixels is not None]:
                yield [path for path, _ in readable], np.stack([pixels for _, pixels in readable])

    def status(self) -> int:
        """1 if some file could not be read."""
        if self.failures:
            log.warning(f"{len(self.failures):,} of {len(self.paths):,} files could not be read.")
        return 1 if self.failures else 0
