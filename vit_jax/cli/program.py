"""Parses the flags, runs one command, and turns its errors into messages and an exit status."""

import argparse
import dataclasses
import gc
import importlib
import importlib.metadata
import io
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NoReturn

from vit_jax.cli import flags
from vit_jax.config import own_code
from vit_jax.config.schema import Config
from vit_jax.fast import building
from vit_jax.system import runtime, terminal
from vit_jax.system.errors import Interrupted, UserError, suggestion

UNFINISHED = 75  # EX_TEMPFAIL: a scheduler should run the same command again

_OVERRIDE = "--config."
# Each command is a function of the same name. Its module has that name too, unless listed here.
_SHARED_MODULES = {
    "extend": "train",
    "refit": "train",
    **dict.fromkeys(("sweep", "study"), "experiments"),
    **dict.fromkeys(("embed", "translate"), "predict"),
    **dict.fromkeys(("export", "compare", "models"), "evaluate"),
    **dict.fromkeys(("check-data", "audit"), "data"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}. See `{self.prog} --help`.\n")


def make_parser() -> tuple[argparse.ArgumentParser, list[str]]:
    parser = _Parser(
        prog="vit-jax",
        description="Train Vision Transformers and ResNets in JAX. The default command is train.",
        epilog="Start with: vit-jax --config=configs/vit_quickstart.py",
    )
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    for add_commands in (
        flags.training,
        flags.preparing,
        flags.answering,
        flags.using,
        flags.looking,
    ):
        add_commands(add)
    return parser, list(commands.choices)


def execute(argv: list[str]) -> int:
    runtime.log_to_stderr()
    sys.unraisablehook = _on_unraisable
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may hold what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        name, options = _parse(argv)
        if name == "train":
            building.start()  # the C kernels are compiled while JAX is imported
        function = name.replace("-", "_")
        module = _imported(f"vit_jax.cli.{_SHARED_MODULES.get(name, function)}")
        return getattr(module, function)(**options) or 0
    except Interrupted as stop:
        print(f"{stop} Run the same command to resume.", file=sys.stderr)
        return UNFINISHED
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 130
    except UserError as error:
        _complain(str(error))
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        pass
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        advice = "Check the path, its permissions and the free space, then try again."
        _complain(f"{error.strerror or error}{place}. {advice}")
    return 1


def _imported(name: str) -> ModuleType:
    """Imports a module, and keeps the garbage collector from searching what that creates.

    JAX and Flax create many lasting objects, and each search of them delays a short command.
    """
    if "jax" in sys.modules:  # so this is not a program's start
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _complain(message: str) -> None:
    print(f"Error: {terminal.printable_lines(message)}", file=sys.stderr)


def _on_unraisable(failure: Any) -> None:
    if str(failure.exc_value) != "Event loop is closed":  # Orbax's reads that outlive a failed one
        sys.__unraisablehook__(failure)


def _parse(argv: list[str]) -> tuple[str, dict]:
    parser, names = make_parser()
    if not argv:
        argv = ["--help"]
    elif argv[0] not in (*names, "-h", "--help", "--version"):
        if not argv[0].startswith("-"):
            parser.error(
                f"there is no command {argv[0]!r}. {suggestion(argv[0], names)}".rstrip(".")
            )
        argv = ["train", *argv]

    overrides, rest = {}, []
    while argv:
        word = argv.pop(0)
        if not word.startswith(_OVERRIDE):
            rest.append(word)
            continue
        field, has_value, value = word.removeprefix(_OVERRIDE).partition("=")
        if not has_value:
            value = argv.pop(0) if argv and not argv[0].startswith("--") else "true"
        overrides[field] = value

    options = vars(parser.parse_args(rest))
    if step := options.pop("step", None):
        options["model"] = f"{options['model'].rstrip('/')}/checkpoints/{step}"
    if options["command"] in ("train", "plan"):
        _require_fields(overrides)
    if "overrides" in options:
        options["overrides"] = overrides
    elif overrides:
        parser.error(f"{options['command']} takes no --config.FIELD flags")
    return options.pop("command"), options


def _require_fields(paths: Iterable[str]) -> None:
    """Refuses a misspelt field before JAX is imported, which takes seconds."""
    known = [field.name for field in dataclasses.fields(Config)]
    for name in (path.partition(".")[0] for path in paths):
        if name not in (*known, *own_code.NAMES):
            raise UserError(f"config.{name} is not a field. {suggestion(name, known)}")


def _version() -> str:
    try:
        return importlib.metadata.version("vit-jax")
    except importlib.metadata.PackageNotFoundError:
        return "unknown (not installed)"
