"""Folds for cross-validation, which keep related photos together.

Photos come in bursts, whether or not a table says so. With a burst on both sides, the head that
memorises best would win. So each photo is also kept with the most similar one of its class.
"""

import numpy as np

from vit_jax.data.own.twins import components
from vit_jax.inference.familiarity import directions

_LEAST_FOR_BURSTS = 10  # examples in a class
_AT_ONCE = 4096  # examples that are compared with each other


def assign(groups: np.ndarray, strata: np.ndarray, count: int) -> np.ndarray:
    """Each example's fold. The groups of each stratum are dealt out in turn, the largest first."""
    _, first, numbers, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    folds = np.empty(len(first), int)
    folds[np.lexsort((-sizes, strata[first]))] = np.arange(len(first)) % count
    return folds[numbers]


def with_bursts(groups: np.ndarray, strata: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Joins each group to its nearest neighbour, as FINCH does (Sarfraz et al., 2019).

    A stratum that would become a single group, which could not be held out, stays as it is.
    """
    _, first, groups = np.unique(groups, return_index=True, return_inverse=True)
    sums = np.zeros((len(first), features.shape[1]), np.float32)
    np.add.at(sums, groups, directions(features))
    nearest, order = np.arange(len(first)), np.argsort(strata[first], kind="stable")
    for stratum in np.split(order, np.flatnonzero(np.diff(strata[first][order])) + 1):
        for members in np.array_split(stratum, -(-len(stratum) // _AT_ONCE)):
            if len(members) >= _LEAST_FOR_BURSTS:
                centres = directions(sums[members])
                closest = (centres @ centres.T - 3 * np.eye(len(members), dtype="f")).argmax(axis=1)
                if components(len(members), np.arange(len(members)), closest).any():
                    nearest[members] = members[closest]
    return components(len(first), np.arange(len(first)), nearest)[groups]
