"""Describe a recording, and exit with 1 if it is damaged or has a gap."""

import argparse
import json
from itertools import pairwise
from typing import IO, Any

import numpy as np
from rich import filesize
from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table

from shmvec.cli import common
from shmvec.errors import UsageError
from shmvec.progress import progress_bar

_BINS = 10
_LONGEST_TEXT = 2000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a folder with runs below it, or one file")
    parser.add_argument("--verify", action="store_true", help="read everything")


def run(arguments: argparse.Namespace, out: IO[str]) -> int:
    faults: list[Any] = []
    try:
        _inspect(arguments.path, arguments.verify, faults, common.console(out))
    except (ImportError, OSError, ValueError) as error:
        raise UsageError(_text(error)) from None
    for fault in dict.fromkeys(map(_text, faults)):
        print(f"FAULT: {fault}", file=out)
    if arguments.verify and not faults:
        print("Every file was read: no damage and no gap.", file=out)
    return int(bool(faults))


def _inspect(path: str, verify: bool, faults: list[Any], console: Console) -> None:
    from shmvec.recording.catalogue import entries_of
    from shmvec.recording.reader import read
    from shmvec.recording.runs import Source

    source = Source.at(path)
    runs = source.runs(faults.append)
    if not runs:
        console.print("There is no episode.")
    for folder in source.killed_before_a_part():
        note = f"note: the run in {_text(folder)} has no part yet. It was killed, or goes on."
        console.print(note, soft_wrap=True)
    while runs:
        first = runs[0].header
        alike = [
            r for r in runs if r.header.env_id == first.env_id and r.header.has_spaces_of(first)
        ]
        runs = [each for each in runs if not any(each is other for other in alike)]
        entries = [e for each in alike for e in entries_of(each, faults.append, source.is_folder)]
        if verify:
            with progress_bar("reading", len(entries)) as report:
                for done, _ in enumerate(read(entries, faults.append)):
                    report(done)
        _show(alike, entries, console)
    for draft in source.drafts:
        note = f"note: {_text(draft)} is unfinished, and not read. Its run was killed, or goes on."
        console.print(note, soft_wrap=True)


def _show(runs: list[Any], entries: list[Any], console: Console) -> None:
    header = runs[0].header
    files = [file for each in runs for file in each.files.values()]
    returns = np.array([entry.reward for entry in entries if not entry.flags[2]])
    size = filesize.decimal(sum(file.stat().st_size for file in files))
    facts = {
        "env": header.env_id or "unknown",
        "observations": header.observation_space,
        "actions": header.action_space,
        "runs": len(runs),
        "episodes": f"{len(entries)}, of which {len(entries) - len(returns)} are unfinished",
        "steps": sum(entry.steps for entry in entries),
        "size": f"{size} in {len(files)} file(s)",
    }
    lines = [f"{name:<14}{_text(value)}" for name, value in facts.items()]
    for each in runs:
        header, origin = each.header, each.header.origin
        lines += ["", f"{_text(each.folder)}: {header.layout} layout, format {header.format}"]
        if each.status:
            ending = "closed" if each.status.closed else "not closed: it was killed, or goes on"
            lines.append(
                f"  {'state':<12}{ending}; {max(each.status.parts, len(each.files))} part(s)"
            )
        known = {name: origin[name] for name in ("started", "seed", "versions", "metadata")}
        for name, value in (known | {"infos": header.infos}).items():
            if value or value == 0:
                lines.append(f"  {name:<12}{_text(json.dumps(value, ensure_ascii=False))}")
    console.print("\n".join(lines), end="\n\n", soft_wrap=True)
    if len(finite := returns[np.isfinite(returns)]):
        left_out = f" ({len(returns) - len(finite)} are not finite)" * (len(finite) < len(returns))
        console.print(f"returns of finished episodes: mean {finite.mean():.6g}{left_out}")
        console.print(_histogram(finite), "")


def _histogram(returns: np.ndarray) -> Table:
    low, high = returns.min(), returns.max()
    edges = np.unique(low * np.linspace(1, 0, _BINS + 1) + high * np.linspace(0, 1, _BINS + 1))
    edges = np.concatenate([[low], edges[(low < edges) & (edges < high)], [high]])
    counts = np.histogram(returns, edges)[0].tolist()
    table = Table("from", "to", "episodes", "", box=None)
    for column in table.columns:
        column.justify = "right"
    for (start, stop), count in zip(pairwise(edges), counts, strict=True):
        bar = ProgressBar(max(counts), count, width=40)  # unlike rich's Bar, it works in ASCII
        table.add_row(f"{start:.6g}", f"{stop:.6g}", str(count), bar)
    return table


def _text(value: Any) -> str:
    """`value` as one line of text, with escapes for the characters that a terminal would act on."""
    text = str(value)
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:_LONGEST_TEXT])
    return shown + "..." * (len(text) > _LONGEST_TEXT)
