"""Lays out the medians, and puts them into a page between the marks `<!-- name -->` and `<!-- /name -->`."""

import re
from collections.abc import Iterable

from bench.fewrel.tables import NAMES
from bench.headline.medians import Row, Table, rounded, rows_of

OPS = {
    "masked_max_avg_pool": "max + mean pooling",
    "attention_pool": "attention pooling",
    "conv_max_pool": "convolution + pooling",
    "weighted_sqdist": "weighted distance",
    "instance_attention": "instance scores + attended distance",
    "multi_cross_scores": "multi-cross scores",
    "cross_attention": "cross-attention, all pairs of sentences",
    "paired_cross_attention": "cross-attention, 8 pairs of 512 × 768",
    "maxsim": "MaxSim, 128 × 128 padded sentences",
}


def filled(page: str, parts: dict[str, str]) -> str:
    def between_marks(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- {name} -->{parts[name]}<!-- /{name} -->"

    return re.sub(r"<!-- ([\w-]+) -->.*?<!-- /\1 -->", between_marks, page, flags=re.DOTALL)


def parts(
    machine: str, models: list[Table], ops: list[Table], means: list[Table], heads: list[Table], search: list[Table]
) -> dict[str, str]:
    """The text for each mark. Each argument but the first has one table from each run."""
    return {
        "machine": machine,
        "runs": str(len(models)),
        **_models(rows_of(models)),
        **_ops(rows_of(ops)),
        **_means(rows_of(means)),
        **_heads(rows_of(heads)),
        **_search(rows_of(search)),
    }


def _table(headings: list[str], rows: Iterable[list[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in [headings, *rows])
    rule = "|---|" + "--:|" * (len(headings) - 1)
    return "\n".join(["", "", head, rule, *body, "", ""])


def _span(rows: list[Row], heading: str) -> str:
    medians = [row.median(heading) for row in rows]
    return f"{rounded(min(medians))} to {rounded(max(medians))}"


def _models(rows: list[Row]) -> dict[str, str]:
    training = [row for row in rows if row.text("work").startswith("training")]
    evaluation = [row for row in rows if row not in training]

    def details(work: list[Row]) -> str:
        cells = (
            [
                NAMES[row.text("model")],
                row.figure("fastproto s"),
                row.ratio_and_range("× plain"),
                row.megabytes("MB"),
                row.megabytes("plain MB"),
            ]
            for row in work
        )
        return _table(["model", "seconds", "over plain", "MB", "plain MB"], cells)

    summary = (
        [NAMES[evaluated.text("model")], evaluated.ratio("× plain"), trained.ratio("× plain")]
        for evaluated, trained in zip(evaluation, training, strict=True)
    )
    return {
        "training-span": _span(training, "× plain"),
        "models-summary": _table(["model", "evaluation, 5-way 5-shot", "training step, 20-way 5-shot"], summary),
        "evaluation": details(evaluation),
        "training": details(training),
    }


def _ops(rows: list[Row]) -> dict[str, str]:
    passes = list(zip(rows[::2], rows[1::2], strict=True))
    summary = (
        [OPS[forward.text("op")], forward.ratio("× plain"), forward.ratio("× best"), both.ratio("× best")]
        for forward, both in passes
    )
    details = (
        [
            f"`{forward.text('op')}`",
            forward.figure("fastproto ms"),
            forward.ratio_and_range("× plain"),
            forward.ratio_and_range("× best"),
            both.ratio_and_range("× best"),
            forward.megabytes("extra MB"),
            forward.megabytes("plain MB"),
        ]
        for forward, both in passes
    )
    return {
        "ops-summary": _table(["op", "over plain eager", "over the best baseline", "the same, with backward"], summary),
        "ops": _table(["op", "ms", "over plain", "over the best", "with backward", "MB", "plain MB"], details),
    }


def _means(rows: list[Row]) -> dict[str, str]:
    details = (
        [row.text("work"), row.figure("`proto` s"), row.ratio_and_range("× loop"), row.figure("no `model` s")]
        for row in rows
    )
    return {
        "means-span": _span(rows, "× loop"),
        "means": _table(["work", "`proto`, seconds", "over the loop", "no `model`, seconds"], details),
    }


def _heads(rows: list[Row]) -> dict[str, str]:
    details = (
        [row.text("head"), row.figure("`evaluate` ms"), *map(row.ratio_and_range, ["× PyTorch", "× easyfsl"])]
        for row in rows
    )
    return {
        "heads-span": _span(rows, "× easyfsl"),
        "heads": _table(["head", "ms an episode", "over batched PyTorch", "over easyfsl"], details),
    }


def _search(rows: list[Row]) -> dict[str, str]:
    ours, *rivals = rows
    method, *_ = ours.runs[0]
    (faiss,) = (row for row in rivals if row.text(method).startswith("FAISS"))
    details = (
        [
            row.text(method),
            row.figure("s"),
            "" if row is ours else row.ratio_and_range("× ours"),
            row.megabytes("extra MB"),
        ]
        for row in rows
    )
    return {
        "over-faiss": faiss.figure("× ours"),
        "search": _table(["method", "seconds", "our speed-up", "MB"], details),
    }
