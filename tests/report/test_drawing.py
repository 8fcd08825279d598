"""What all pictures share."""

import pytest

from vit_jax.report import drawing


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (3e12, 3e13, ["3e+12", "1e+13", "3e+13"]),
        (1e-4, 1e-1, ["0.0001", "0.001", "0.01", "0.1"]),
    ],
)
def test_a_logarithmic_axis_shows_plain_numbers(low, high, expected):
    with drawing.styled():
        figure, axes = drawing.canvas()
        drawing.logarithmic_x(axes, low, high)
        axes.plot([low, high], [0, 1])
        svg = drawing.as_svg(figure).decode()
    assert "mathdefault" not in svg
    assert all(f">{text}<" in svg for text in expected)
