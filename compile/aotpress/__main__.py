import sys

from .errors import Error, needing_extra


def main() -> None:
    try:
        with needing_extra("build"):
            from . import cli
    except Error as error:
        sys.exit(f"error: {error}")
    cli.main()


if __name__ == "__main__":
    main()
