"""Evaluation over several ways, shots or noise rates, and its plot."""

import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fastproto.arguments import argument
from fastproto.data.examples import Examples
from fastproto.data.reading import as_examples
from fastproto.data.source import PathLike
from fastproto.data.writing import replacing
from fastproto.episodes.evaluation.report import Report
from fastproto.episodes.evaluation.run import evaluate
from fastproto.episodes.resolving import resolve_model

AXES = ("way", "shot", "noise")


def sweep(
    examples: Examples, *, way: Sequence[Any], shot: Sequence[Any], noise: Sequence[float], **options: Any
) -> Iterator[Report]:
    """`evaluate` for each combination, with the model loaded once."""
    examples = as_examples(examples, "examples")
    settings = list(itertools.product(way, shot, noise))
    if len(settings) > 1:
        choice = {name: options.pop(name, None) for name in ("checkpoint", "encoder", "model")}
        options["checkpoint"] = resolve_model(examples, **choice, shortlist=options.get("shortlist"))
    for setting in settings:
        yield evaluate(examples, **dict(zip(AXES, setting, strict=True)), **options)


def check_plot(path: PathLike, settings: int) -> None:
    """Raises now what `plot` would raise after the work."""
    if settings < 2:
        raise ValueError(f"a plot needs several values of {argument('way')}, {argument('shot')} or {argument('noise')}")
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"the name of a plot must end in .png, .svg or .pdf, got {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("a plot needs matplotlib: pip install matplotlib")


def plot(reports: Sequence[Report], path: PathLike) -> None:
    """Accuracy against the setting that has most values, with a curve for each value of the others."""
    from matplotlib.figure import Figure

    along = max(AXES, key=lambda axis: len({getattr(report, axis) for report in reports}))
    curves: dict[str, list[Report]] = {}
    for report in sorted(reports, key=lambda report: getattr(report, along)):
        name = ", ".join(f"{axis} {getattr(report, axis):g}" for axis in AXES if axis != along)
        curves.setdefault(name, []).append(report)
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=along, ylabel="accuracy, % (95% interval)")
    axes.set_title(", ".join(dict.fromkeys(report.model for report in reports)))
    for name, points in curves.items():
        values = [getattr(point, along) for point in points]
        accuracies = [100 * point.accuracy for point in points]
        errors = [100 * point.ci95 for point in points]
        axes.errorbar(values, accuracies, errors, marker="o", capsize=3, label=name)
    axes.legend()
    with replacing(Path(path), "wb") as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=120)
