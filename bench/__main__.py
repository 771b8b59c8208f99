"""Times every op beside three baselines, and prints the tables."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.options import add_options, add_outputs, check_options, write_outputs
from bench.table import markdown, roofline, rows_of


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add_options(parser.add_argument)
    add_outputs(parser.add_argument)
    args = parser.parse_args()
    check_options(parser, args)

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
    if any(row["size"] == "large" for row in rows):
        print(f"\n{roofline(rows)}")
    write_outputs(args, rows, "plot")
    return 0


if __name__ == "__main__":
    sys.exit(main())
