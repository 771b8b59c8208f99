"""Runs the studies behind the README's speed figures several times, and writes their medians into the manual.

Each run of a study is a new process. The studies take turns, so a busy spell of the machine spoils one run at most.
"""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path

from bench.headline import pages
from bench.headline.medians import Table, tables_in
from fastproto.data.writing import replacing

ROOT = Path(__file__).parents[2]
PEERS = ("easyfsl", "faiss")
STUDIES = {
    "models": ["bench.models", "--devices", "cpu", "--no-compile", "--visits", "1"],
    "ops": ["fastproto", "bench", "--size", "large", "--compile", "--ops", *pages.OPS],
    "episodes": ["bench.episodes", "--visits", "2"],
    "search": ["bench.classes", "--parts", "search", "--visits", "1"],
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.headline", description=__doc__)
    add = parser.add_argument
    add("--train", nargs="+", type=Path, required=True, metavar="FILE", help="FewRel's relations to train on")
    add("--test", type=Path, required=True, metavar="FILE", help="and those to evaluate on")
    add("--runs", type=int, default=5, metavar="N", help="of each study (5)")
    add("--out", type=Path, default=Path("runs/headline"), metavar="DIR", help="keeps each run's output (%(default)s)")
    add("--resume", action="store_true", help="make only the runs that are not in that folder yet")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    if missing := [name for name in PEERS if importlib.util.find_spec(name) is None]:
        parser.error(f"the tables compare with {' and '.join(missing)}; pip install easyfsl faiss-cpu")
    return args


def output_of(study: str, run: int, args: argparse.Namespace) -> str:
    path = args.out / f"{study}-{run}.md"
    if not (args.resume and path.exists()):
        print(f"run {run} of {args.runs}: {study}", file=sys.stderr)
        files = ["--train", *args.train, "--test", args.test] if study == "models" else []
        command = [sys.executable, "-m", *STUDIES[study], *files]
        printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        with replacing(path, "wb") as file:
            file.write(printed)
    return path.read_text(encoding="utf-8")


def main() -> None:
    args = parse()
    args.out.mkdir(parents=True, exist_ok=True)
    outputs = [{study: output_of(study, run, args) for study in STUDIES} for run in range(1, args.runs + 1)]

    def runs_of(study: str, table: int = 0) -> list[Table]:
        return [tables_in(output[study])[table] for output in outputs]

    machine = outputs[0]["ops"].splitlines()[0]
    parts = pages.parts(
        machine, runs_of("models"), runs_of("ops"), runs_of("episodes"), runs_of("episodes", 1), runs_of("search")
    )
    for page in (ROOT / "README.md", ROOT / "docs/performance.md"):
        text = pages.filled(page.read_text(encoding="utf-8"), parts)
        with replacing(page, "w") as file:
            file.write(text)
        print(f"wrote {page}")


if __name__ == "__main__":
    main()
