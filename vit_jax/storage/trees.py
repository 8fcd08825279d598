"""Writes and reads trees of arrays with Orbax, and tells what its errors mean."""

import errno
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from vit_jax.storage.formats import by_path

_MISSING = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
_OUT_OF_REACH = r"UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED"  # TensorStore's


class TreeWriter:
    """Each host writes its own shards, in the background."""

    def __init__(self) -> None:
        import orbax.checkpoint as ocp

        class Portable(ocp.type_handlers.ArrayHandler):
            """Names no devices, so that plain Orbax restores the arrays on any machine."""

            def typestr(self) -> str:
                return "np.ndarray"

        types = ocp.type_handlers.create_type_handler_registry(
            (jax.Array, Portable(enable_write_sharding_file=False)),
            (np.ndarray, ocp.type_handlers.NumpyHandler()),
        )
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        handlers.add(
            None, ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(type_handler_registry=types)
        )
        handlers.add(None, ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        self._writer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(handler_registry=handlers)
        )

    def save(self, path: epath.Path, trees: Mapping[str, Any], record: dict[str, Any]) -> None:
        import orbax.checkpoint as ocp

        items = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}
        self._writer.save(path, args=ocp.args.Composite(record=ocp.args.JsonSave(record), **items))

    def wait(self) -> None:
        self._writer.wait_until_finished()


def read_tree(
    path: epath.Path, shapes: Mapping[str, tuple[int, ...]], shardings: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the arrays by path, provided that the folder claims exactly these shapes.

    Of an array in `shardings`, each host reads only its own shards. The others come as NumPy's.
    """
    import orbax.checkpoint as ocp

    handler = ocp.PyTreeCheckpointHandler()  # unlike a checkpointer, it waits for no other host
    claimed = handler.metadata(path).tree  # Orbax takes memory for whatever this says
    if {name: tuple(entry.shape) for name, entry in by_path(claimed).items()} != shapes:
        raise ValueError("its arrays do not have the sizes in its record")
    how = [
        ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=shardings[name])
        if name in shardings
        else ocp.RestoreArgs(restore_type=np.ndarray)
        for name in by_path(claimed)
    ]
    args = ocp.args.PyTreeRestore(restore_args=_like(claimed, how))
    restored = by_path(handler.restore(path, args=args))
    return {name: x if name in shardings else np.asarray(x) for name, x in restored.items()}


def _like(tree: Any, leaves: list[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def is_read_error(error: BaseException) -> bool:
    """Whether the storage failed, which says nothing of the data on it."""
    for cause in _causes(error):
        numbers = [int(number) for number in re.findall(r"OS error (\d+)", str(cause))]
        if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
            numbers.append(cause.errno or 0)
        if set(numbers) - set(_MISSING) or re.search(_OUT_OF_REACH, str(cause)):
            return True
    return False


def brief(error: BaseException) -> str:
    """The root cause in one line, without TensorStore's trail of source locations."""
    *_, root = _causes(error)
    text = " ".join(str(root).split()) or type(root).__name__
    for cause in ("No space left on device", "File too large", "Disk quota exceeded"):
        if cause in text:
            return cause
    return text.split(" [source locations")[0][:200].rstrip(".")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
