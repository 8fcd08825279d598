import logging

import pytest


@pytest.fixture
def messages(monkeypatch):
    """What the package logs."""
    texts, handler, logger = [], logging.Handler(), logging.getLogger("vit_jax")
    handler.emit = lambda record: texts.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    level = logger.level
    logger.setLevel(logging.INFO)
    yield texts
    logger.setLevel(level)
