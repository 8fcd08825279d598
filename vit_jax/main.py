"""The program's entry point. It imports next to nothing before it can answer Ctrl-C."""

import sys
from collections.abc import Sequence
from typing import NoReturn

from vit_jax.system import signals


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status. With no command named, it trains."""
    from vit_jax.cli.program import execute

    return execute(list(sys.argv[1:] if argv is None else argv))


def run() -> NoReturn:
    signals.exit_on_interrupt()
    from vit_jax.system import allocator

    with signals.held_back():
        allocator.restart_with_huge_pages()
    sys.exit(main())


if __name__ == "__main__":
    run()
