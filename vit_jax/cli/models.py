"""`vit-jax models`."""

import json
from pathlib import Path

from vit_jax.system import terminal

TESTED = Path(__file__).parents[1] / "pretrained" / "tested.json"  # from benchmarks/backbones.py


def command(as_json: bool) -> None:
    tested = json.loads(TESTED.read_text("utf-8"))
    if as_json:
        print(json.dumps(tested["results"]))
        return
    rows = [
        [
            *(x["name"], x["licence"], x["preset"] or "", f"{x['parameters'] / 1e6:.1f} M"),
            *terminal.cost_cells(x),
            "-" if x["grocery_accuracy"] is None else f"{x['grocery_accuracy']:.1%}",
        ]
        for x in tested["results"]
    ]
    heading = ["name", "licence", "config", "parameters", "size", "per photo", "grocery"]
    print(
        f"{terminal.table([heading, *rows], left=3)}\n\n"
        f"Times are for one core, in JAX, on {tested['machine']}.\n"
        "Grocery is a linear probe's test accuracy on 81 similar products; - is not measured.\n"
        "Use a name with --config.pretrained=NAME. Other sizes of these architectures load too.\n"
        "So does DINOv3, which has a licence of its own and was checked only on random weights."
    )
