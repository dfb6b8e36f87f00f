"""Where `quire` and `python -m quire` begin."""

from quire.cli.encoding import use_utf8
from quire.cli.gc_pause import pause_gc


def main() -> None:
    use_utf8()
    with pause_gc():
        from quire.cli import main as command
    command.main()


if __name__ == "__main__":
    main()
