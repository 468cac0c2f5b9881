"""Draws the throughput comparison."""

from pathlib import Path

from matplotlib.figure import Figure
from workloads import WORKLOADS

SERIES = {
    "auto": ('shmvec, num_workers="auto"', "#0b5cad"),
    "caller_steps": ("shmvec, with caller_steps", "#4d9de0"),
    "per_env": ("shmvec, one process per env", "#a9d0f5"),
    "sync": ("SyncVectorEnv", "#7f7f7f"),
    "subproc": ("SubprocVecEnv", "#c7c7c7"),
    "envpool": ("EnvPool (its own C++ envs)", "#e08e0b"),
}


def draw_chart(results: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    axes = figure.subplots()
    width = 0.85 / len(SERIES)
    for position, (name, (label, colour)) in enumerate(SERIES.items()):
        rows = [
            (x, row[name] / row["async"]) for x, row in enumerate(results.values()) if name in row
        ]
        offsets = [x + (position - (len(SERIES) - 1) / 2) * width for x, _ in rows]
        bars = axes.bar(offsets, [ratio for _, ratio in rows], width, label=label, color=colour)
        axes.bar_label(bars, [f"{r:.0f}" if r >= 10 else f"{r:.1f}" for _, r in rows], fontsize=7)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set(yscale="log", ylabel="times as fast as AsyncVectorEnv")
    axes.set_xticks(range(len(results)), [WORKLOADS[key].label for key in results], fontsize=8)
    axes.legend(ncols=2, fontsize=8, frameon=False)
    figure.savefig(path, dpi=90)
