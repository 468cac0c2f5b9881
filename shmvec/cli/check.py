"""Tell whether an env is fit to vectorise, and exit with 1 if it has a fault."""

import argparse
from typing import IO

import gymnasium
from rich.table import Table

from shmvec.cli import common
from shmvec.diagnostics.check import check
from shmvec.spaces.layout import SMALLEST_VIEW, BatchLayout, Kind


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_env_arguments(parser)
    parser.add_argument(
        "--steps",
        type=common.positive(int),
        help="default: 300 and on to an episode's end, for up to 1.5 s",
    )
    parser.add_argument(
        "--timeout",
        type=common.positive(float),
        default=20,
        help="for one step or reset; default: 20",
    )


def run(arguments: argparse.Namespace, out: IO[str]) -> int:
    target = common.find_env(arguments.env, arguments.env_kwargs)
    findings = (checked := check(target.make, arguments.steps, arguments.timeout)).findings
    if checked.space is not None:
        _show_layout(checked.space, out)
    for is_fault, message in findings.values():
        print(f"{'FAULT' if is_fault else 'note'}: {message}", file=out)
    faults = sum(is_fault for is_fault, _ in findings.values())
    verdict = "is fit to vectorise" + ", with a process for each env" * ("alone" in findings)
    verdict += ", as far as was seen" * ("no end" in findings)
    print(f"{target.name} {f'has {faults} fault(s)' if faults else verdict}.", file=out)
    return int(faults > 0)


def _show_layout(space: gymnasium.Space, out: IO[str]) -> None:
    table = Table("leaf", "dtype", "shape", "bytes", "transport")
    table.columns[0].overflow = "fold"
    for node in BatchLayout(space, 1, "observation", packed=True).nodes:
        if node.kind == Kind.PACKED:
            table.add_row(node.path, "-", "-", "varies", "pickled or packed")
        elif node.dtype is not None:
            how = "zero-copy" if node.row_nbytes >= SMALLEST_VIEW else "shared, small copy"
            table.add_row(node.path, str(node.dtype), str(node.shape), str(node.row_nbytes), how)
    common.console(out).print(table)
