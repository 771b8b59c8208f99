"""Draws the tables: speed-ups, and times over the sweep of N."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastproto.benchmarks.table import Row, seconds_of

LABELS = {"fastproto": "fastproto", "plain": "plain eager", "algebra": "best eager form", "compile": "torch.compile"}
BASELINES = list(LABELS)[1:]
COLOURS = dict(zip(LABELS, ["#d55e00", "#999999", "#0072b2", "#009e73"], strict=True))


def _seconds(row: Row, kind: str) -> float:
    """NaN, which is not drawn, for a contender that failed."""
    kinds = ["algebra", "onednn", "numpy"] if kind == "algebra" else [kind]
    return min(filter(None, (seconds_of(row, one) for one in kinds)), default=math.nan)


def _bars(axes: Axes, rows: list[Row], names: list[str], label: str) -> None:
    kinds = [kind for kind in BASELINES if kind in rows[0]]
    for offset, kind in enumerate(kinds):
        ratios = [_seconds(row, kind) / _seconds(row, "fastproto") for row in rows]
        places = [i + 0.27 * (offset - (len(kinds) - 1) / 2) for i in range(len(rows))]
        axes.bar_label(axes.barh(places, ratios, 0.27, color=COLOURS[kind], label=LABELS[kind]), fmt=" %.1f", size=7)
    axes.set_yticks(range(len(rows)), names)
    axes.set(xscale="log", xlabel=label, xmargin=0.15)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()


def _curves(axes: Axes, rows: list[Row]) -> None:
    for kind in (kind for kind in LABELS if kind in rows[0]):
        times = [_seconds(row, kind) * 1e3 for row in rows]
        axes.loglog([row["shape"]["N"] for row in rows], times, "o-", color=COLOURS[kind], label=LABELS[kind])
    axes.set(xlabel="classes", ylabel="ms, forward")


def plot(rows: list[Row], path: str) -> None:
    panels: dict[str, list[Row]] = {}
    for row in rows:
        if not row["backward"]:
            subject = row["op"] if row["size"].startswith("N=") else f"{row['size']} size"
            panels.setdefault(f"{subject} ({row['device']})", []).append(row)
    columns = min(3, len(panels))
    lines = -(-len(panels) // columns)
    figure = Figure(figsize=(5.5 * columns, 4.5 * lines), layout="constrained")
    for i, (title, members) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, i, title=title)
        if members[0]["size"].startswith("N="):
            _curves(axes, members)
        else:
            _bars(axes, members, [row["op"] for row in members], "fastproto's speed-up, forward")
        axes.legend(fontsize=8)
    figure.savefig(path, dpi=100)


def plot_models(rows: list[Row], path: str) -> None:
    panels: dict[str, list[Row]] = {}
    for row in rows:
        panels.setdefault(f"{'training step' if row['training'] else 'evaluation'} ({row['device']})", []).append(row)
    figure = Figure(figsize=(5 * len(panels), 3), layout="constrained")
    for i, (title, members) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), i, title=title)
        _bars(axes, members, [row["model"] for row in members], "fastproto's speed-up")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, title="over")
    figure.savefig(path, dpi=100)
