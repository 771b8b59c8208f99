"""The tables and the plot, from whichever runs have finished."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bench.fewrel.runs import NOISES, NOISY, RUNS, Run
from fastproto.data.markdown import aligned

TABLES = "results.md"
PLOT = "noise.png"
NAMES = {"proto": "ProtoNet", "catt": "ProtoCATT", "hatt": "Proto-HATT", "hapn": "HAPN", "mlman": "MLMAN"}
Results = dict[Run, dict[str, Any]]


def _accuracy(results: Results, run: Run, way: int = 5) -> str:
    report = results[run]["reports"][way] if run in results else None
    return "" if report is None else f"{100 * report['accuracy']:.1f} ± {100 * report['ci95']:.1f}"


def _main(results: Results) -> list[list[str]]:
    table = [["model", "shots", "5-way", "10-way", "steps", "step kept"]]
    for run in sorted((x for x in RUNS if x in results and 10 in x.ways), key=lambda run: run.shot):
        steps = [f"{results[run]['training'][key]:,}" for key in ("steps", "weights_step")]
        table.append([NAMES[run.model], str(run.shot), *(_accuracy(results, run, way) for way in run.ways), *steps])
    return table


def _noise(results: Results) -> list[list[str]]:
    rows = [[NAMES[model], *(_accuracy(results, Run(model, noise=noise)) for noise in NOISES)] for model in NOISY]
    return [["model", *(f"{noise:.0%} noise" for noise in NOISES)], *(row for row in rows if any(row[1:]))]


def _ablations(results: Results) -> list[list[str]]:
    table = [["model", "part", "with it", "without it"]]
    for run in (x for x in RUNS if x in results and x.without):
        figures = _accuracy(results, Run(run.model)), _accuracy(results, run)
        table.append([NAMES[run.model], run.without.replace("_", " "), *figures])
    return table


def _plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="noisy shots, %", ylabel="5-way 5-shot accuracy, % (95% interval)")
    for model in NOISY:
        reports = [results[run]["reports"][5] for noise in NOISES if (run := Run(model, noise=noise)) in results]
        if reports:
            x, y, error = ([100 * report[key] for report in reports] for key in ("noise", "accuracy", "ci95"))
            axes.errorbar(x, y, error, marker="o", markersize=4, capsize=3, label=NAMES[model])
            axes.legend()
    figure.savefig(path, dpi=110)


def write(results: Results, folder: Path) -> None:
    tables = [aligned(_main(results), 1), aligned(_noise(results), 1), aligned(_ablations(results), 2)]
    (folder / TABLES).write_text("\n\n".join("\n".join(table) for table in tables) + "\n", encoding="utf-8")
    _plot(results, folder / PLOT)
