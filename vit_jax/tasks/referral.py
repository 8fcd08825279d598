"""Leaves the least certain answers to a person, so that the others reach a wanted precision."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vit_jax.storage.calibration import Calibration
from vit_jax.system import terminal
from vit_jax.tasks.precision import threshold_for
from vit_jax.tasks.predictions import Predictions, percent

USUAL_PRECISIONS = (0.9, 0.95, 0.98, 0.99)


def referrals(
    precisions: Sequence[float],
    calibration: Calibration,
    predictions: Predictions,
    is_unknown: np.ndarray | None,
) -> dict[str, Any]:
    """Chooses each threshold on the validation answers, and tries it on `predictions`."""
    certainty, is_right = predictions.certainty, predictions.is_right
    assert certainty is not None
    stored = calibration.confidence, calibration.is_right
    basis = (certainty, is_right) if stored[0] is None or stored[1] is None else stored
    rows = []
    for precision in precisions:
        threshold = threshold_for(precision, *basis)  # type: ignore[arg-type]
        is_kept = ~needs_review(certainty, np.inf if threshold is None else threshold, is_unknown)
        rows.append(
            {
                "precision": precision,
                "threshold": threshold,
                "left_to_person": float(1 - is_kept.mean()),
                "reached": float(is_right[is_kept].mean()) if is_kept.any() else None,
            }
        )
    return {"thresholds": rows, "thresholds_from": "these images" if stored[0] is None else "val"}


def needs_review(
    certainty: np.ndarray, threshold: float, is_unknown: np.ndarray | None
) -> np.ndarray:
    return (certainty.astype(float) < threshold) | (False if is_unknown is None else is_unknown)


def described(scores: dict[str, Any]) -> str:
    rows = [
        [
            f"{100 * row['precision']:g}%",
            "none" if row["threshold"] is None else f"{row['threshold']:.6f}",
            *map(percent, (row["left_to_person"], row["reached"])),
        ]
        for row in scores["thresholds"]
    ]
    origin = "validation data, and tried on these images"
    if scores["thresholds_from"] != "val":
        origin = "these images, which flatters them"
    heading = ["precision needed", "threshold", "left to a person", "precision reached"]
    return (
        f"{terminal.table([heading, *rows])}\n"
        f"The thresholds were chosen on {origin}. `predict --threshold=T` applies one."
    )
