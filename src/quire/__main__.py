"""Where `quire` and `python -m quire` begin."""

from quire.cli.loading import loading


def main() -> None:
    with loading():
        from quire.cli import main as command
    command.main()


if __name__ == "__main__":
    main()
