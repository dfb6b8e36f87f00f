"""Where `quire` and `python -m quire` begin."""

import gc
import os
import sys

from quire.cli.encoding import use_utf8
from quire.cli.gc_pause import pause_gc


def main() -> None:
    use_utf8()
    if sys.argv[1:] == ["worker"] and "QUIRE_NODE" in os.environ:
        sys.exit(_serve_on_node())
    with pause_gc():
        from quire.cli import main as command
    command.main()


def _serve_on_node() -> int:
    """Be a node's worker without loading the command line, since each check waits for this."""
    with pause_gc():
        import asyncio

        import quire.worker.commands  # noqa: F401
        from quire.worker.main import serve

    gc.set_threshold(5_000)  # this and the freeze are as in `cli.main`
    status = asyncio.run(serve())
    gc.freeze()
    return status


if __name__ == "__main__":
    main()
