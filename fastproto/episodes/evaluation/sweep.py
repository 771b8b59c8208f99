"""Evaluation over several ways, shots or noise rates, and its table."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from fastproto.data.descriptions import as_mapping
from fastproto.data.examples import Examples
from fastproto.data.markdown import aligned, escaped
from fastproto.data.reading import as_examples
from fastproto.episodes.evaluation.intervals import plus_minus
from fastproto.episodes.evaluation.report import TRAINED_ON_TEST_CLASSES, Report
from fastproto.episodes.evaluation.run import evaluate
from fastproto.scoring.resolving import ModelChoice

AXES = ("way", "shot", "noise")
STANDARD = {"way": [5, 10], "shot": [1, 5]}  # the settings that papers on FewRel report


def sweep(
    examples: Examples, *, way: Sequence[Any], shot: Sequence[Any], noise: Sequence[float], **options: Any
) -> Iterator[Report]:
    """`evaluate` for each combination, with the model loaded once and each text through a tuned encoder once."""
    examples = as_examples(examples, "examples")
    settings = list(itertools.product(way, shot, noise))
    remembering: AbstractContextManager[None] = nullcontext()
    if len(settings) > 1:
        choice = {name: options.pop(name, None) for name in ("checkpoint", "encoder", "model")}
        options["checkpoint"] = ModelChoice(**choice, shortlist=options.get("shortlist")).resolve(examples)
        remembering = options["checkpoint"].model.encoder.remembering()
    if options.get("descriptions") is not None:
        options["descriptions"] = as_mapping(options["descriptions"])
    with remembering:
        for setting in settings:
            yield evaluate(examples, **dict(zip(AXES, setting, strict=True)), **options)


def table(reports: Sequence[Report]) -> str:
    """Markdown, with a column for each way and shot and a row for each noise rate, in percent of the queries."""
    columns = list(dict.fromkeys((report.way, report.shot) for report in reports))
    cells = {(x.noise, x.way, x.shot): f"{100 * x.accuracy:.2f} {plus_minus(x.ci95)} of {x.scored:,}" for x in reports}
    rows = [["model", *(f"{way}-way {shot}-shot" for way, shot in columns)]]
    models = " or ".join(dict.fromkeys(report.model for report in reports))
    for noise in dict.fromkeys(report.noise for report in reports):
        name = f"{models}, noise {noise:g}" if noise else models
        name += "" if reports[0].dirichlet is None else f", Dirichlet({reports[0].dirichlet:g}) queries"
        name += TRAINED_ON_TEST_CLASSES * any(report.trained_classes for report in reports)
        rows.append([escaped(name), *(cells[noise, way, shot] for way, shot in columns)])
    notes = dict.fromkeys(f"{x.way}-way {x.shot}-shot: {note}" for x in reports for note in x.notes_on_queries())
    return "\n\n".join(["\n".join(aligned(rows, 1)), *notes])
