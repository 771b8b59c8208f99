"""Is one model better than another? Scores groups of checkpoints on the same episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastproto.arguments import argument, check_at_least
from fastproto.checkpoint import Checkpoint
from fastproto.data.descriptions import as_mapping
from fastproto.data.examples import Examples
from fastproto.data.markdown import aligned, escaped
from fastproto.data.reading import as_examples
from fastproto.data.text import printable
from fastproto.episodes.distinct import distinct
from fastproto.episodes.evaluation.intervals import estimate, plus_minus
from fastproto.episodes.evaluation.report import TRAINED_ON_TEST_CLASSES, Report
from fastproto.episodes.evaluation.run import evaluate
from fastproto.scoring.resolving import ModelChoice, Source

_SETTING = ("way", "shot", "queries", "episodes", "noise", "seed", "descriptions", "na_rate", "scored")
_IN_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "±": r"$\pm$"}
)


@dataclass(frozen=True)
class Comparison:
    """Accuracies are from 0 to 1, and each `ci95` is half the width of a 95% interval.

    Attributes:
        groups: each has its `name`, the `accuracies` of its training seeds, their mean `accuracy`, its `ci95`, and in
            `trained_classes` how many of the test classes it was trained on. All but the first also have their
            `difference` from the first, its `difference_ci95`, and `is_significant`.
        setting: the episodes that all were scored on.
        notes: what the intervals cover, and what they do not.
    """

    groups: list[dict[str, Any]]
    setting: dict[str, Any]
    notes: list[str]

    def _rows(self) -> list[list[str]]:
        rows = [["run", "seeds", "accuracy, %", f"over {self.groups[0]['name']}, points", "beyond the interval"]]
        for group in self.groups:
            gap = ["", ""]
            if "difference" in group:
                gap[0] = f"{100 * group['difference']:+.2f} {plus_minus(group['difference_ci95'])}"
                gap[1] = "yes" if group["is_significant"] else "no"
            accuracy = f"{100 * group['accuracy']:.2f} {plus_minus(group['ci95'])}"
            name = group["name"] + TRAINED_ON_TEST_CLASSES * bool(group.get("trained_classes"))
            rows.append([name, str(len(group["accuracies"])), accuracy, *gap])
        return rows

    def markdown(self) -> str:
        table = aligned([list(map(escaped, row)) for row in self._rows()], 1)
        return "\n".join([*table, "", *map(escaped, self.notes)])

    def latex(self) -> str:
        """A `table` that needs no package."""
        heading, *rows = (" & ".join(map(_in_latex, row)) + r" \\" for row in self._rows())
        tabular = [r"\begin{tabular}{lrrrr}", r"\hline", heading, r"\hline", *rows, r"\hline", r"\end{tabular}"]
        caption = rf"\caption{{{_in_latex(' '.join(self.notes))}}}"
        return "\n".join([r"\begin{table}", r"\centering", *tabular, caption, r"\end{table}"])

    def __str__(self) -> str:
        return self.markdown()


def _in_latex(text: str) -> str:
    return " ".join(printable(text).split()).translate(_IN_LATEX)


def compare(examples: Examples, runs: Mapping[str, Sequence[Source]], **options: Any) -> Comparison:
    """Compares each group of checkpoints with the first.

    Args:
        runs: for each name, models that differ only in their training seed, as folders, `Checkpoint` or `Model`.
        options: of `evaluate`, such as `way`, `shot`, `episodes` and `descriptions`.
    """
    if len(runs) < 2:
        raise ValueError(f"a comparison needs at least two runs, and there is {len(runs) or 'none'}")
    check_at_least(2, episodes=options.get("episodes", 2))
    if options.get("shot") == "all":
        raise ValueError(f"a comparison runs episodes, so {argument('shot')} must be a number")
    if options.get("descriptions") is not None:
        options["descriptions"] = as_mapping(options["descriptions"])
    examples = distinct(as_examples(examples, "examples"))
    loaded = {name: _loaded(name, sources, examples) for name, sources in runs.items()}  # a bad one fails at once
    reports = {name: [evaluate(examples, one, **options) for one in group] for name, group in loaded.items()}
    results = {name: _results_by_seed(loaded[name], reports[name]) for name in reports}
    first, *_ = results
    report = reports[first][0]
    count = min(report.scored, report.sentences)
    groups = [
        _figures(name, results[name], None if name == first else results[first], count)
        | {"trained_classes": max(one.trained_classes for one in reports[name])}
        for name in results
    ]
    return Comparison(groups, {name: getattr(report, name) for name in _SETTING}, _notes(report, results))


def _loaded(name: str, sources: Sequence[Source], examples: Examples) -> list[Checkpoint]:
    if not isinstance(sources, list | tuple) or not sources:
        raise ValueError(f"the run {name} needs a list of one or more checkpoints")
    return [ModelChoice(source).resolve(examples) for source in sources]


def _results_by_seed(checkpoints: Sequence[Checkpoint], reports: Sequence[Report]) -> np.ndarray:
    """A row for each training seed. Checkpoints that share one say no more of its luck than one does."""
    of_seed: dict[Any, list[np.ndarray]] = {}
    for checkpoint, report in zip(checkpoints, reports, strict=True):
        seed = checkpoint.training.get("seed", checkpoint.model)
        of_seed.setdefault(seed, []).append(np.array(report.episode_accuracies))
    return np.stack([np.mean(rows, axis=0) for rows in of_seed.values()])


def _figures(name: str, results: np.ndarray, baseline: np.ndarray | None, count: int) -> dict[str, Any]:
    accuracy, ci95 = estimate(results, count=count)
    figures = {"name": name, "accuracies": results.mean(1).tolist(), "accuracy": accuracy, "ci95": ci95}
    if baseline is not None:
        difference, margin = estimate(results, baseline, count)
        figures |= {"difference": difference, "difference_ci95": margin, "is_significant": abs(difference) > margin}
    return figures


def _notes(report: Report, results: Mapping[str, np.ndarray]) -> list[str]:
    setting = f"{report.way}-way {report.shot}-shot"
    setting += " with descriptions" * report.descriptions
    setting += f", {report.noise:.0%} noise" * bool(report.noise)
    setting += f", {report.na_rate:.0%} none of the above" * bool(report.na_rate)
    single = [name for name, group in results.items() if len(group) == 1]
    coverage = "The 95% intervals cover the draw of episodes and the training seeds."
    if single:
        coverage = (
            "The 95% intervals cover the draw of episodes. They do not cover the training seed of "
            f"{', '.join(single)}, which needs at least two seeds. Seeds often matter more than episodes."
        )
    return [f"{setting}, on the same {report.episodes:,} episodes, with {report.scored:,} queries.", coverage]
