"""`vit-jax check-data`."""

import collections
from pathlib import Path

from vit_jax.config.schema import Config
from vit_jax.data import catalog
from vit_jax.data.own.photos import Collection
from vit_jax.data.source import labels_of
from vit_jax.system import terminal
from vit_jax.system.errors import UserError


def command(path: str) -> None:
    root = Path(path).expanduser().resolve()
    if not root.exists():
        raise UserError(f"{path} does not exist. Give a folder of class folders, or a CSV file.")
    collection = Collection.scan(root, thorough=True)
    warnings = list(collection.warnings())
    try:
        _print_counts(collection)
    finally:  # they may explain why the data cannot be divided
        for warning in warnings:
            print("\n" + "\n".join(map(terminal.printable, warning.split("\n"))))
    if not warnings:
        print("\nNo unreadable files, no duplicates across splits, and no imbalance.")


def _print_counts(collection: Collection) -> None:
    dataset = collection.dataset()
    splits = vars(catalog.divide(dataset, Config(dataset=str(collection.root))))
    counts = [collections.Counter(labels_of(s).tolist()) for s in splits.values()]
    rows = [[name, *(f"{c[n]:,}" for c in counts)] for n, name in enumerate(dataset.class_names)]
    totals = ["all", *(f"{len(source):,}" for source in splits.values())]
    print(terminal.table([["class", *splits], *rows, totals]))
    if len(dataset.split_names) < 3:
        print("\nThe splits that the data lacks are held out of its training images, as shown.")
