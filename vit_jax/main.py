"""The command line: flags, then one command. With no command named, it trains."""

import argparse
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence
from typing import NoReturn

from vit_jax import allocator, runtime
from vit_jax.errors import Interrupted, UserError, suggestion

UNFINISHED = 75  # EX_TEMPFAIL: a scheduler should run the same command again

_OVERRIDE = "--config."
_MODEL = "a workdir, an export, hf:OWNER/NAME, a Hugging Face or timm folder, or a .npz file"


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

    train = add("train", "train a model, or resume its run")
    train.add_argument("--config", required=True, help="FILE.py or FILE.py:PRESET")
    train.add_argument("--workdir", help="where the run is kept (default: a folder under runs/)")
    train.add_argument("--profile", action="store_true", help="trace a few steps into the workdir")
    train.epilog = "Set any field with --config.FIELD=VALUE, as in --config.model.depth=4."

    evaluate = add("evaluate", "score a model: accuracy, each class, and the confusion matrix")
    evaluate.add_argument("model", help=_MODEL)
    evaluate.add_argument("--dataset", help="a name, a folder or a CSV file (default: the run's)")
    evaluate.add_argument("--split", help="train, val, test, or a slice such as test[:1000]")
    evaluate.add_argument("--json", dest="as_json", action="store_true", help="print one object")

    predict = add("predict", "classify image files")
    predict.add_argument("model", help=_MODEL)
    predict.add_argument("images", nargs="+", help="files, or folders to search recursively")
    predict.add_argument("--top", type=_count, default=3, help="classes to show (default: 3)")
    styles = predict.add_mutually_exclusive_group()
    for style in ("csv", "json"):
        options = {"dest": "style", "action": "store_const", "const": style, "default": "table"}
        styles.add_argument(f"--{style}", help="print one line an image", **options)  # type: ignore[arg-type]

    export = add("export", "write a model for use elsewhere, and check what was written")
    export.add_argument("model", help=_MODEL)
    export.add_argument(
        "--format",
        choices=("safetensors", "onnx", "stablehlo"),
        help="default: by the suffix of --out, or else safetensors",
    )
    export.add_argument("--out", help="the file, or for safetensors the folder")
    export.add_argument("--force", action="store_true", help="replace an earlier export")

    check_data = add("check-data", "count photos by class and split, and find faulty ones")
    check_data.add_argument("path", help="a folder of photos, or a CSV file of paths and labels")
    return parser, list(commands.choices)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    runtime.log_to_stderr()
    try:
        name, options = _parse(list(sys.argv[1:] if argv is None else argv))
        module = importlib.import_module(f"vit_jax.commands.{name.replace('-', '_')}")
        return module.command(**options) or 0
    except Interrupted as stop:
        print(f"{stop} Run the same command to resume.", file=sys.stderr)
        return UNFINISHED
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 130
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        pass
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        advice = "Check the path, its permissions and the free space, then try again."
        print(f"Error: {error.strerror or error}{place}. {advice}", file=sys.stderr)
    return 1


def run() -> NoReturn:
    """The program's entry point."""
    allocator.restart_with_huge_pages()
    sys.exit(main())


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
    if "config" in options:
        options["overrides"] = overrides
    elif overrides:
        parser.error(f"{options['command']} takes no --config.FIELD flags")
    return options.pop("command"), options


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _version() -> str:
    try:
        return importlib.metadata.version("vit-jax")
    except importlib.metadata.PackageNotFoundError:
        return "unknown (not installed)"


if __name__ == "__main__":
    run()
