"""Evaluation over several ways, shots or noise rates, and its plot."""

import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fastproto.data.text import PathLike
from fastproto.episodes.evaluation import evaluate
from fastproto.episodes.inputs import Examples
from fastproto.episodes.loading import settle
from fastproto.episodes.report import Report

AXES = ("way", "shot", "noise")


def sweep(
    examples: Examples, *, way: Sequence[Any], shot: Sequence[int], noise: Sequence[float], **options: Any
) -> Iterator[Report]:
    """`evaluate` for each combination, with the model loaded once."""
    if len(way) * len(shot) * len(noise) > 1:
        source = [options.pop(name, None) for name in ("checkpoint", "encoder", "model")]
        options["checkpoint"] = settle(examples, source[0], source[1], source[2], options.get("shortlist"), None)
    for setting in itertools.product(way, shot, noise):
        yield evaluate(examples, **dict(zip(AXES, setting, strict=True)), **options)


def check_plot(path: PathLike, settings: int) -> None:
    if settings < 2:
        raise ValueError("--plot needs several values of --way, --shot or --noise, as in --shot 1,5,10")
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, got {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


def plot(reports: Sequence[Report], path: PathLike) -> None:
    """Accuracy against the setting that has most values, with a curve for each value of the others."""
    from matplotlib.figure import Figure

    counts = {axis: len({getattr(report, axis) for report in reports}) for axis in AXES}
    along = max(AXES, key=counts.__getitem__)
    curves: dict[str, list[Report]] = {}
    for report in sorted(reports, key=lambda report: getattr(report, along)):
        curves.setdefault(", ".join(f"{x} {getattr(report, x):g}" for x in AXES if x != along), []).append(report)
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=along, ylabel="accuracy, % (95% interval)")
    axes.set_title(", ".join(dict.fromkeys(report.model for report in reports)))
    for name, points in curves.items():
        x, y, error = ([getattr(point, key) for point in points] for key in (along, "accuracy", "ci95"))
        axes.errorbar(x, [100 * v for v in y], [100 * v for v in error], marker="o", capsize=3, label=name)
    axes.legend()
    figure.savefig(path, dpi=120)
