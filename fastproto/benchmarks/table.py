"""Turns the contenders' records into one row for each op, size and pass."""

import math
from typing import Any

from fastproto.data.markdown import aligned

Row = dict[str, Any]

GROUP = ("op", "size", "device", "backward", "precision")
OWN = ("fastproto", "bfloat16", "serial")  # fastproto, and fastproto on bfloat16 inputs and on one thread
BASELINES = ("plain", "algebra", "onednn", "numpy", "compile")
HEADINGS = (
    "op", "size", "pass", "fastproto ms", "plain ms", "algebra ms", "oneDNN ms", "NumPy ms", "compile ms", "× plain",
    "× best", "extra MB", "plain MB", "error",
)  # fmt: skip


def fastest(records: list[dict[str, Any]]) -> Row:
    """For each kind of contender, its quickest record. One that failed stands only if all of its kind did."""
    kinds: Row = {}
    for record in sorted(records, key=lambda record: record.get("seconds", math.inf)):
        figures = {key: record[key] for key in ("seconds", "wall_seconds", "error", "mark") if key in record}
        kinds.setdefault(record["contender"].partition(":")[0], figures | {"workspace_bytes": record.get("workspace")})
    return kinds


def table_rows(records: list[dict[str, Any]]) -> list[Row]:
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for record in records:
        groups.setdefault(tuple(record[key] for key in GROUP), []).append(record)
    return [_row(members) for members in groups.values()]


def _row(records: list[dict[str, Any]]) -> Row:
    row = {key: records[0][key] for key in (*GROUP, "shape", "flops", "traffic", "machine")} | fastest(records)
    row["problems"] = {record["contender"]: record["problem"] for record in records if "problem" in record}
    own = seconds_of(row, "fastproto")
    limits = row["machine"]
    if own is None:
        return row
    baselines = {kind: seconds for kind in BASELINES if (seconds := seconds_of(row, kind))}
    if "plain" in baselines:
        row["over_plain"] = baselines["plain"] / own
    if baselines:
        row["over_best"] = min(baselines.values()) / own
    if not row["backward"] and limits["flops"]:
        shares = {"FMA": row["flops"] / limits["flops"], "read": row["traffic"] / limits["bandwidth"]}
        row["bound"] = max(shares, key=shares.__getitem__)
        row["share_of_peak"] = shares[row["bound"]] / own
    return row


def seconds_of(row: Row, kind: str) -> float | None:
    """None for a kind that failed or did not run."""
    return row.get(kind, {}).get("seconds")


def number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.3g}" if value < 999.5 else f"{value:.0f}"


def milliseconds(figures: Row | None, clock: str = "seconds") -> str:
    """A contender's cell, with its mark."""
    if figures is None or clock not in figures:
        return "failed" if figures and figures["mark"] else "–"
    return number(figures[clock] * 1e3) + ("*" if figures["mark"] else "")


def footnotes(rows: list[Row]) -> list[str]:
    notes = [
        f"- {row['op']}, {row['size']}, {row['precision']}{' + backward' * row['backward']}, {name}: {problem}"
        for row in rows
        for name, problem in row["problems"].items()
    ]
    if any(row[kind]["mark"] == "inexact" for row in rows for kind in (*OWN, *BASELINES) if kind in row):
        notes.insert(0, "- A time with * is of an inexact result. It still counts toward the best.")
    return ["", *notes] if notes else []


def _cells(row: Row) -> list[str]:
    memory = (row.get(kind, {}).get("workspace_bytes") for kind in ("fastproto", "plain"))
    error = row["fastproto"].get("error")
    return [
        row["op"] + ("" if row["device"] == "cpu" else f" ({row['device']})"),
        row["size"] + (", bfloat16" if row["precision"] == "bfloat16" else ""),
        "+ backward" if row["backward"] else "forward",
        *(milliseconds(row.get(kind)) for kind in ("fastproto", *BASELINES)),
        number(row.get("over_plain")),
        number(row.get("over_best")),
        *("–" if size is None else f"{size / 1e6:.0f}" for size in memory),
        "–" if error is None else f"{error:.0e}",
    ]


def machine_lines(rows: list[Row]) -> list[str]:
    lines = []
    for machine in {row["device"]: row["machine"] for row in rows}.values():
        flops = f"{machine['flops'] / 1e9:.0f} GFLOP/s and " if machine["flops"] else ""
        lines.append(
            f"{machine['name']}; torch {machine['torch']}; {machine['backend']} back end; "
            f"peak {flops}{machine['bandwidth'] / 1e9:.0f} GB/s.\n"
        )
    return lines


def markdown(rows: list[Row]) -> str:
    """A column that no row has a figure for is left out."""
    columns = [column for column in zip(HEADINGS, *map(_cells, rows), strict=True) if set(column[1:]) != {"–"}]
    table = [list(cells) for cells in zip(*columns, strict=True)]
    return "\n".join([*machine_lines(rows), *aligned(table, left=3), *footnotes(rows)])


def roofline(rows: list[Row]) -> str:
    """For the large size: the share of the peak, the gain from threads, and the gain from bfloat16 inputs."""
    table = [["op", "pass", "of peak", "× one thread", "bfloat16 × float32"]]
    for row in rows:
        own = seconds_of(row, "fastproto")
        if (row["size"], row["precision"]) == ("large", "float32") and own:
            op, _, direction, *_ = _cells(row)
            share = f"{row['share_of_peak']:.0%} {row['bound']}" if "bound" in row else ""
            serial = seconds_of(row, "serial")
            half = seconds_of(row, "bfloat16")
            gains = [f"{serial / own:.2f}" if serial else "–", f"{own / half:.2f}" if half else "–"]
            table.append([op, direction, share, *gains])
    return "\n".join(aligned(table, left=2))
