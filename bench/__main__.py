"""Times every op beside three baselines, and prints one table."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from bench.options import add_options
from bench.table import markdown, rows_of


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add_options(parser.add_argument)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows as JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw them, as PNG, SVG or PDF")
    args = parser.parse_args()
    if "cuda" in (args.devices or []) and not torch.cuda.is_available():
        parser.error("--devices cuda: there is no GPU")
    if args.visits < 1:
        parser.error("--visits must be at least 1")
    for path in filter(None, [args.json, args.plot]):
        path.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as folder:
        raw = Path(folder, "raw.json")
        options = ["--ops", *args.ops, "--sizes", *args.sizes, f"--visits={args.visits}", f"--benchmark-json={raw}"]
        options += ["--no-compile"] * args.no_compile + (["--devices", *args.devices] if args.devices else [])
        quiet = ["-qqx", "-rN", "--benchmark-quiet", "--disable-warnings", "--tb=short"]
        suite = Path(__file__).parent
        done = subprocess.run([sys.executable, "-m", "pytest", suite, *quiet, *options], stdout=sys.stderr)
        if done.returncode:
            return done.returncode
        records = json.loads(raw.read_text() or "{}").get("benchmarks") if raw.exists() else None
    if not records:
        parser.error("none of these ops has these sizes")
    rows = rows_of(records)
    print(markdown(rows))
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))
    if args.plot:
        from bench.plot import plot

        plot(rows, args.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
