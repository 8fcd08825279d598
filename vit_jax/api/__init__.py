"""The Python API. Only here are the other parts wired together."""
