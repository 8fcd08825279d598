"""Whether two models really differ, from their answers on the same test images."""

import dataclasses
import math

import numpy as np
from scipy import stats

LEVEL = 0.05


@dataclasses.dataclass(frozen=True)
class Difference:
    points: float  # of accuracy, in percent: the first's less the second's
    p: float
    counts_seeds: bool  # if not, it speaks only of these trained models, and not of their recipes


def difference(first: np.ndarray, second: np.ndarray) -> Difference:
    """Each argument says whether an answer was right: [seeds, images].

    With one seed each this is McNemar's exact test. With more it is a t-test on the differences,
    image by image, whose variance also takes in the spread between seeds. A side with one seed is
    taken to spread as the other does.
    """
    gaps = first.mean(axis=0) - second.mean(axis=0)
    spreads = [side.mean(axis=1).var(ddof=1) for side in (first, second) if len(side) > 1]
    if not spreads or len(gaps) < 2:
        wins, losses = int((gaps > 0).sum()), int((gaps < 0).sum())
        p = stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
        return Difference(100 * gaps.mean(), p, counts_seeds=False)

    parts = [(gaps.var(ddof=1) / len(gaps), len(gaps) - 1)]  # variances, and degrees of freedom
    if len(spreads) == 2:
        parts += [(s / len(x), len(x) - 1) for s, x in zip(spreads, (first, second), strict=True)]
    else:
        seeds = max(len(first), len(second))
        parts.append((spreads[0] * (1 + 1 / seeds), seeds - 1))
    variance = sum(part for part, _ in parts)
    if not variance:
        return Difference(100 * gaps.mean(), float(gaps.mean() == 0), counts_seeds=True)
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)  # Satterthwaite's
    p = 2 * stats.t.sf(abs(gaps.mean()) / math.sqrt(variance), freedom)
    return Difference(100 * gaps.mean(), p, counts_seeds=True)
