"""Is one model better than another? Scores heads, and groups of checkpoints, on the same episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastproto.arguments import argument, check_at_least
from fastproto.data.descriptions import as_mapping
from fastproto.data.markdown import aligned, escaped
from fastproto.data.text import printable
from fastproto.episodes.evaluation.contenders import Contender, Contenders, Runs, named_runs
from fastproto.episodes.evaluation.intervals import estimate, plus_minus
from fastproto.episodes.evaluation.report import TRAINED_ON_TEST_CLASSES, Report
from fastproto.episodes.evaluation.run import Task
from fastproto.settings.evaluation import EvaluationConfig

_SETTING = ("way", "shot", "queries", "episodes", "noise", "seed", "descriptions", "na_rate", "dirichlet", "scored")
_ENOUGH_SEEDS = 3  # with two, Student's factor is 12.7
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
            `difference` from the first, its `difference_ci95`, and `is_significant`. A head `is_head`, and has one
            accuracy. A group of two seeds `needs_more_seeds`, and the tables leave out the intervals that rest on it.
        setting: the episodes that all were scored on.
        notes: what the intervals cover, and what they do not.
    """

    groups: list[dict[str, Any]]
    setting: dict[str, Any]
    notes: list[str]

    def _rows(self) -> list[list[str]]:
        first = self.groups[0]
        rows = [["run", "seeds", "accuracy, %", f"over {first['name']}, points", "beyond the interval"]]
        for group in self.groups:
            name = group["name"] + TRAINED_ON_TEST_CLASSES * bool(group.get("trained_classes"))
            seeds = "" if group.get("is_head") else str(len(group["accuracies"]))
            accuracy = f"{100 * group['accuracy']:.2f}"
            if not group.get("needs_more_seeds"):
                accuracy += f" {plus_minus(group['ci95'])}"
            rows.append([name, seeds, accuracy, *(["", ""] if group is first else _gap(group, first))])
        if all(group.get("is_head") for group in self.groups):
            return [[name, *figures] for name, _, *figures in rows]
        return rows

    def markdown(self) -> str:
        table = aligned([list(map(escaped, row)) for row in self._rows()], 1)
        return "\n".join([*table, "", *map(escaped, self.notes)])

    def latex(self) -> str:
        """A `table` that needs no package."""
        heading, *rows = (" & ".join(map(_in_latex, row)) + r" \\" for row in self._rows())
        columns = "l".ljust(len(self._rows()[0]), "r")
        tabular = [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\hline",
            heading,
            r"\hline",
            *rows,
            r"\hline",
            r"\end{tabular}",
        ]
        caption = rf"\caption{{{_in_latex(' '.join(self.notes))}}}"
        return "\n".join([r"\begin{table}", r"\centering", *tabular, caption, r"\end{table}"])

    def __str__(self) -> str:
        return self.markdown()


def _gap(group: dict[str, Any], first: dict[str, Any]) -> list[str]:
    difference = f"{100 * group['difference']:+.2f}"
    if group.get("needs_more_seeds") or first.get("needs_more_seeds"):
        return [difference, "needs more seeds"]
    return [f"{difference} {plus_minus(group['difference_ci95'])}", "yes" if group["is_significant"] else "no"]


def _in_latex(text: str) -> str:
    return " ".join(printable(text).split()).translate(_IN_LATEX)


def compare(examples: Any, runs: Runs, **options: Any) -> Comparison:
    """Compares each run with the first, episode by episode.

    Args:
        runs: a list of heads, each a name, a class or an object. Or a dict, which gives each name a head or a list of
            models that differ only in their training seed, as folders, `Checkpoint` or `Model`.
        options: of `evaluate`, such as `way`, `shot`, `episodes` and `dirichlet`. The heads are put on the vectors of
            `encoder` or `checkpoint`, which are made once.
    """
    runs = named_runs(runs)
    if len(runs) < 2:
        raise ValueError(f"a comparison needs at least two runs, and there is {len(runs) or 'none'}")
    check_at_least(2, episodes=options.get("episodes", 2))
    if options.get("shot") == "all":
        raise ValueError(f"a comparison runs episodes, so {argument('shot')} must be a number")
    if options.get("descriptions") is not None:
        options["descriptions"] = as_mapping(options["descriptions"])
    contenders = Contenders(Task(examples, EvaluationConfig(**options)), runs)
    reports = {name: list(map(contenders.report, group)) for name, group in contenders.groups.items()}
    results = {name: _results_by_seed(group, reports[name]) for name, group in contenders.groups.items()}
    first, *_ = results
    report = reports[first][0]
    count = min(report.scored, report.sentences)
    groups = [
        _figures(name, results[name], None if name == first else results[first], count)
        | {
            "trained_classes": max(one.trained_classes for one in reports[name]),
            "is_head": len(group) == 1 and group[0].is_head,
            "needs_more_seeds": 1 < len(results[name]) < _ENOUGH_SEEDS,
        }
        for name, group in contenders.groups.items()
    ]
    setting = {name: getattr(report, name) for name in _SETTING}
    return Comparison(groups, setting, [_episodes_in_words(report), *_coverage(groups), *report.notes_on_queries()])


def _results_by_seed(group: Sequence[Contender], reports: Sequence[Report]) -> np.ndarray:
    """A row for each training seed. Checkpoints that share one say no more of its luck than one does."""
    of_seed: dict[Any, list[list[float]]] = {}
    for (checkpoint, is_head), report in zip(group, reports, strict=True):
        seed = checkpoint.model if is_head else checkpoint.training.get("seed", checkpoint.model)
        of_seed.setdefault(seed, []).append(report.episode_accuracies)
    return np.stack([np.mean(rows, axis=0) for rows in of_seed.values()])


def _figures(name: str, results: np.ndarray, baseline: np.ndarray | None, count: int) -> dict[str, Any]:
    accuracy, ci95 = estimate(results, count=count)
    figures = {"name": name, "accuracies": results.mean(1).tolist(), "accuracy": accuracy, "ci95": ci95}
    if baseline is not None:
        difference, margin = estimate(results, baseline, count)
        figures |= {"difference": difference, "difference_ci95": margin, "is_significant": abs(difference) > margin}
    return figures


def _episodes_in_words(report: Report) -> str:
    setting = f"{report.way}-way {report.shot}-shot"
    setting += " with descriptions" * report.descriptions
    setting += f", {report.noise:.0%} noise" * bool(report.noise)
    setting += f", {report.na_rate:.0%} none of the above" * bool(report.na_rate)
    if report.dirichlet is not None:
        setting += f", Dirichlet({report.dirichlet:g}) queries"
    return f"{setting}, on the same {report.episodes:,} episodes, with {report.scored:,} queries."


def _coverage(groups: Sequence[dict[str, Any]]) -> list[str]:
    trained = [group for group in groups if not group["is_head"]]
    with_one = ", ".join(group["name"] for group in trained if len(group["accuracies"]) == 1)
    with_two = ", ".join(group["name"] for group in trained if group["needs_more_seeds"])
    notes = ["The 95% intervals cover the draw of episodes."]
    if with_one:
        notes[0] += (
            f" They do not cover the training seed of {with_one}, which needs at least {_ENOUGH_SEEDS} seeds. Seeds "
            "often matter more than episodes."
        )
    elif trained:
        notes = ["The 95% intervals cover the draw of episodes and the training seeds."]
    if with_two:
        notes.append(
            f"Two seeds say too little of their spread. For an interval, train {with_two} on {_ENOUGH_SEEDS} or more."
        )
    return notes
