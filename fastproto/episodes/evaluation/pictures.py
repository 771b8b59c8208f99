"""Draws reports. matplotlib is optional and slow to import, so each function imports it."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastproto.arguments import argument
from fastproto.data.descriptions import Descriptions, as_mapping
from fastproto.data.labels import spelled_as
from fastproto.data.source import PathLike
from fastproto.data.text import printable
from fastproto.data.writing import replacing
from fastproto.episodes.evaluation.report import Report
from fastproto.episodes.evaluation.sweep import AXES

_MOST_CLASSES = 40  # in a confusion matrix
_LONGEST_LABEL = 42


def check_picture(path: PathLike) -> None:
    """Raises now what drawing would raise after the work."""
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"the name of a plot must end in .png, .svg or .pdf, got {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("a plot needs matplotlib: pip install matplotlib")


def check_plot(path: PathLike, settings: int) -> None:
    if settings < 2:
        raise ValueError(f"a plot needs several values of {argument('way')}, {argument('shot')} or {argument('noise')}")
    check_picture(path)


def _save(figure: Any, path: PathLike) -> None:
    with replacing(Path(path), "wb") as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=120)


def _in_words(setting: float | str) -> str:
    return setting if isinstance(setting, str) else f"{setting:g}"


def plot(reports: Sequence[Report], path: PathLike) -> None:
    """Accuracy against the setting that has most values, with a curve for each value of the others."""
    from matplotlib.figure import Figure

    along = max(AXES, key=lambda axis: len({getattr(report, axis) for report in reports}))
    curves: dict[str, list[Report]] = {}
    has_ranges = any(isinstance(getattr(report, along), str) for report in reports)  # each value is then a name
    for report in reports if has_ranges else sorted(reports, key=lambda report: getattr(report, along)):
        name = ", ".join(f"{axis} {_in_words(getattr(report, axis))}" for axis in AXES if axis != along)
        curves.setdefault(name, []).append(report)
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=along, ylabel="accuracy, % (95% interval)")
    axes.set_title(", ".join(dict.fromkeys(report.model for report in reports)))
    for name, points in curves.items():
        values = [getattr(point, along) for point in points]
        values = list(map(_in_words, values)) if has_ranges else values
        accuracies = [100 * point.accuracy for point in points]
        errors = [100 * point.ci95 for point in points]
        axes.errorbar(values, accuracies, errors, marker="o", capsize=3, label=name)
    if not has_ranges:
        ticks = sorted({getattr(report, along) for report in reports})
        axes.set_xticks(ticks, list(map(_in_words, ticks)))
    axes.legend()
    _save(figure, path)


def _captions(labels: Sequence[Any], descriptions: Descriptions | None) -> list[str]:
    """Each label, and the name that its description gives: all of a short one, or else what is before its colon."""
    given = {} if descriptions is None else as_mapping(descriptions)
    captions = []
    for label, key in zip(labels, spelled_as(given, labels), strict=True):
        name, colon, _ = " ".join(given.get(key, "").split()).partition(": ")
        is_name = name not in ("", str(label)) and (colon or len(name) <= _LONGEST_LABEL)
        captions.append(printable(f"{label}: {name}" if is_name else str(label))[:_LONGEST_LABEL])
    return captions


def plot_confusion(report: Report, path: PathLike, descriptions: Descriptions | None = None) -> None:
    """The share of each class's queries that got each answer. Of more than 40 classes, those with most mistakes.

    With `descriptions`, as in `evaluate`, a class's name stands beside its label. That is the first text of an entry
    in pid2name.json, the part of a description before a colon, or the whole of a short one.
    """
    from matplotlib.figure import Figure

    tally, labels = report.all_counts()
    classes, shares = tally.matrix(_MOST_CLASSES)
    names = _captions([labels[number] for number in classes], descriptions)
    side = 2.5 + 0.08 * max(12, *map(len, names)) + 0.28 * len(names)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.add_subplot(xlabel="answer", ylabel="true class")
    part = f"; the {len(names)} most confused of {len(labels)}" if len(names) < len(labels) else ""
    axes.set_title(f"% of each class's queries\n{report.way}-way {report.shot}-shot{part}")
    axes.imshow(shares**0.5, cmap="Blues", vmin=0, vmax=1)  # the root keeps small shares visible
    axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    for row, column in zip(*(shares >= 0.005).nonzero(), strict=True):
        share = shares[row, column]
        colour = "white" if share > 0.4 else "black"
        axes.text(column, row, f"{100 * share:.0f}", ha="center", va="center", size=8, color=colour)
    _save(figure, path)
