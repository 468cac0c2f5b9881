"""The shmvec command. Each subcommand is a module with `configure` and `run`."""

import argparse
import contextlib
import sys
from collections.abc import Sequence

from shmvec.cli import bench, check, record
from shmvec.cli.common import UsageError

_COMMANDS = {"bench": bench, "check": check, "record": record}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="shmvec")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.add_argument("env", metavar="ENV_ID", help="a registered id, or module:factory")
        command.configure(subparser)
    arguments = parser.parse_args(argv)
    out = sys.stdout
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what envs print must not spoil the output
            return _COMMANDS[arguments.command].run(arguments, out)
    except UsageError as error:
        print(f"shmvec: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
