"""The first part's tables, from whatever records exist."""

from pathlib import Path

from bench.gpu.processes import read_records
from fastproto.benchmarks.arena import Record
from fastproto.benchmarks.table import BASELINES, Row, fastest, footnotes, milliseconds, number, table_rows
from fastproto.data.markdown import aligned


def own_faults(out: Path) -> list[Record]:
    """The marked records that are fastproto's. A check has no contender."""
    records = [record for name in ("checks", "ops", "models") for record in read_records(out / f"{name}.jsonl")]
    return [x for x in records if x["mark"] and x.get("contender", "fastproto").startswith("fastproto")]


def _checks(records: list[Record]) -> list[str]:
    table = [["op", "dtype", "result", "error, as a share of the tolerance"]]
    for record in sorted(records, key=lambda record: (record["op"], record["dtype"])):
        table.append([record["op"], record["dtype"], record["result"], record["detail"]])
    return aligned(table, left=4)


def _ratio(own: Record | None, others: list[Record], clock: str) -> str:
    times = [other[clock] for other in others if clock in other]
    return number(min(times) / own[clock]) if times and own and clock in own else "–"


def _comparison(row: Row, kinds: tuple[str, ...]) -> list[str]:
    """Each kind's time by events, and fastproto's by the wall clock; then the lead over the best by each."""
    own = row.get("fastproto")
    baselines = [row[kind] for kind in kinds if kind in row]
    return [
        *(milliseconds(row.get(kind)) for kind in ("fastproto", *kinds)),
        _ratio(own, baselines, "seconds"),
        milliseconds(own, "wall_seconds"),
        _ratio(own, baselines, "wall_seconds"),
    ]


def _headings(kinds: tuple[str, ...]) -> list[str]:
    return [*(f"{kind} ms" for kind in ("fastproto", *kinds)), "× best", "wall ms", "× best, wall"]


def _ops(rows: list[Row]) -> list[str]:
    table = [["op", "size", "precision", "pass", *_headings(BASELINES), "of peak"]]
    for row in rows:
        direction = "+ backward" if row["backward"] else "forward"
        share = f"{row['share_of_peak']:.0%} {row['bound']}" if "bound" in row else ""
        table.append([row["op"], row["size"], row["precision"], direction, *_comparison(row, BASELINES), share])
    return [*aligned(table, left=4), *footnotes(rows)]


def _models(records: list[Record]) -> list[str]:
    table = [["model", "precision", *_headings(("plain",))]]
    for names in dict.fromkeys((record["model"], record["precision"]) for record in records):
        forms = [record for record in records if (record["model"], record["precision"]) == names]
        table.append([*names, *_comparison(fastest(forms), ("plain",))])
    problems = [f"- {x['model']}, {x['precision']}, {x['contender']} {x['problem']}" for x in records if "problem" in x]
    return [*aligned(table, left=2), "", *problems]


def markdown(out: Path) -> str:
    unknown = {"name": "An unknown machine", "torch": "unknown", "flops": None, "bandwidth": None}
    machine = (read_records(out / "machine.jsonl") or [unknown])[-1]
    rows = table_rows([record | {"machine": machine} for record in read_records(out / "ops.jsonl")])
    sections = {
        "Against float64": _checks(read_records(out / "checks.jsonl")),
        "A training step": _models(read_records(out / "models.jsonl")),
        "Ops": _ops(rows),
    }
    lines = [f"{machine['name']}; torch {machine['torch']}."]
    for title, table in sections.items():
        lines += ["", f"## {title}", "", *table]
    return "\n".join(lines)
