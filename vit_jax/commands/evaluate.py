"""`vit-jax evaluate`."""

import json

from vit_jax.classifier import load, predictions
from vit_jax.data import catalog
from vit_jax.storage.run import Run


def command(workdir: str, as_json: bool) -> None:
    classifier, config = load(workdir), Run.existing(workdir).config()
    test = catalog.divide(catalog.open_dataset(config.dataset), config).test
    scores = predictions(classifier, test, config.batch_eval).scores()
    if as_json:
        print(json.dumps(scores))
    else:
        print(f"Accuracy {scores['accuracy']:.2%} on {scores['examples']:,} test images")
