"""The shmvec command. Each subcommand is a module with `configure` and `run`."""

import argparse
import sys
from collections.abc import Sequence
from typing import IO, NoReturn

from shmvec.cli import bench, check, evaluate, inspect, record
from shmvec.errors import UsageError
from shmvec.system.streams import take_standard_output

_COMMANDS = {
    "bench": bench,
    "check": check,
    "evaluate": evaluate,
    "record": record,
    "inspect": inspect,
}


def command() -> int:
    """The entry point of the program. Returns its exit code.

    Standard output is kept for the result. What envs print, even from C, goes to standard error.
    """
    encoding = sys.stdout.encoding if sys.stdout else None
    arguments = _parse(sys.argv[1:])
    with open(take_standard_output(), "w", encoding=encoding, errors="backslashreplace") as out:
        return _run(arguments, out)


def main(argv: Sequence[str]) -> int:
    return _run(_parse(argv), sys.stdout)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exits with a one-line message. argparse would print the whole usage first."""
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="shmvec")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(subparser)
    return parser.parse_args(argv)


def _run(arguments: argparse.Namespace, out: IO[str]) -> int:
    try:
        return _COMMANDS[arguments.command].run(arguments, out)
    except UsageError as error:
        print(f"shmvec: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
