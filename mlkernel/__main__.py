"""The `mlkernel` command, which `python -m mlkernel` also runs."""

import argparse
import signal
import sys
from collections.abc import Sequence

from . import __version__
from .reproduce import TABLES, reproduce


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    options = _build_parser().parse_args(arguments)
    try:
        reproduce(options.table, options.data, options.out, options.quick)
    except KeyboardInterrupt:
        print("mlkernel: interrupted. The same command resumes.", file=sys.stderr)
        return 128 + signal.SIGINT
    except (MemoryError, OSError, ValueError) as error:
        print(f"mlkernel: error: {error}", file=sys.stderr)
        return 1
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mlkernel", description="Multilayer arc-cosine kernel machines."
    )
    parser.add_argument("--version", action="version", version=f"mlkernel {__version__}")
    command = parser.add_subparsers(required=True).add_parser(
        "reproduce",
        help="run a published experiment",
        description="Run a published experiment, and print the measured and the published "
        "test errors. A data set whose original files are missing is regenerated, and "
        "labeled as such. After an interruption, the same command resumes.",
    )
    command.add_argument(
        "table", metavar="TABLE", choices=TABLES, help=f"one of {', '.join(TABLES)}"
    )
    command.add_argument(
        "--data",
        metavar="DIR",
        help="the directory of the data sets; without it they are downloaded, unless "
        "--quick is given",
    )
    command.add_argument(
        "--out",
        metavar="DIR",
        default="results",
        help="the directory for results.csv, results.md and results.png (default: %(default)s)",
    )
    command.add_argument(
        "--quick",
        action="store_true",
        help="use a few thousand rows and download nothing; errors are then higher",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
