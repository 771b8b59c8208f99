"""Turns pytest-benchmark's records into one row for each op, size and pass."""

from typing import Any

Row = dict[str, Any]

BASELINES = ("plain", "algebra", "compile")
HEADINGS = (
    "op", "size", "pass", "fastproto ms", "plain ms", "algebra ms", "compile ms", "× plain", "× best",
    "extra MB", "plain MB", "error",
)  # fmt: skip


def rows_of(records: list[dict[str, Any]]) -> list[Row]:
    rows: dict[str, Row] = {}
    for record in records:
        facts, seconds = record["extra_info"], record["stats"]["min"]
        row = rows.setdefault(
            record["group"],
            {key: facts[key] for key in ("op", "size", "shape", "device", "backward", "flops", "traffic", "machine")},
        )
        kind = facts["contender"].partition(":")[0]
        if kind not in row or seconds < row[kind]["seconds"]:
            row[kind] = {"seconds": seconds, "error": facts["error"], "workspace_bytes": facts["workspace"]}
    for row in rows.values():
        own, limits = row["fastproto"]["seconds"], row["machine"]
        row["over_plain"] = row["plain"]["seconds"] / own
        row["over_best"] = min(row[kind]["seconds"] for kind in BASELINES if kind in row) / own
        if not row["backward"] and limits["flops"]:
            shares = {"FMA": row["flops"] / limits["flops"], "read": row["traffic"] / limits["bandwidth"]}
            row["bound"] = max(shares, key=shares.__getitem__)
            row["share_of_peak"] = shares[row["bound"]] / own
    return list(rows.values())


def number(value: float) -> str:
    return f"{value:.3g}" if value < 999.5 else f"{value:.0f}"


def _cells(row: Row) -> list[str]:
    memory = (row[kind]["workspace_bytes"] for kind in ("fastproto", "plain"))
    return [
        row["op"] + ("" if row["device"] == "cpu" else f" ({row['device']})"),
        row["size"],
        "+ backward" if row["backward"] else "forward",
        *(number(row[kind]["seconds"] * 1e3) if kind in row else "–" for kind in ("fastproto", *BASELINES)),
        number(row["over_plain"]),
        number(row["over_best"]),
        *("–" if size is None else f"{size / 1e6:.0f}" for size in memory),
        f"{row['fastproto']['error']:.0e}",
    ]


def machine_lines(rows: list[Row]) -> list[str]:
    lines = []
    for machine in {row["device"]: row["machine"] for row in rows}.values():
        flops = f"{machine['flops'] / 1e9:.0f} GFLOP/s and " if machine["flops"] else ""
        lines.append(
            f"{machine['name']}; torch {machine['torch']}; {machine['backend']} back end; float32; "
            f"peak {flops}{machine['bandwidth'] / 1e9:.0f} GB/s.\n"
        )
    return lines


def aligned(table: list[list[str]], left: int) -> list[str]:
    """The lines of a Markdown table whose first `left` columns are text."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rule = ["-" * width if i < left else "-" * (width - 1) + ":" for i, width in enumerate(widths)]
    pads = [str.ljust if i < left else str.rjust for i in range(len(widths))]
    return [
        f"| {' | '.join(pad(cell, width) for cell, pad, width in zip(cells, pads, widths, strict=True))} |"
        for cells in [table[0], rule, *table[1:]]
    ]


def markdown(rows: list[Row]) -> str:
    return "\n".join([*machine_lines(rows), *aligned([list(HEADINGS), *map(_cells, rows)], left=3)])


def roofline(rows: list[Row]) -> str:
    """For the large size: the share of the peak, the gain from threads, and the gain from bfloat16 inputs."""
    table = [["op", "pass", "of peak", "× one thread", "bfloat16 × float32"]]
    for row in rows:
        if row["size"] == "large":
            own, (op, _, direction, *_) = row["fastproto"]["seconds"], _cells(row)
            share = f"{row['share_of_peak']:.0%} {row['bound']}" if "bound" in row else ""
            threads = f"{row['serial']['seconds'] / own:.2f}" if "serial" in row else "–"
            table.append([op, direction, share, threads, f"{own / row['bfloat16']['seconds']:.2f}"])
    return "\n".join(aligned(table, left=2))
