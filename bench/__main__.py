"""Times every op beside its baselines, and prints the tables."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.options import add_options, add_outputs, check_options, write_outputs
from fastproto.benchmarks.table import markdown, roofline


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add_options(parser.add_argument)
    add_outputs(parser.add_argument)
    args = parser.parse_args()
    check_options(parser, args)

    with tempfile.TemporaryDirectory() as folder:
        kept = (args.json or Path(folder, "rows.json")).resolve()
        kept.write_text("[]")
        options = ["--ops", *args.ops, "--sizes", *args.sizes, f"--visits={args.visits}", f"--rows={kept}"]
        options += ["--dtypes", *args.dtypes]
        options += ["--no-compile"] * args.no_compile + (["--devices", *args.devices] if args.devices else [])
        quiet = ["-qq", "-rN", "--benchmark-quiet", "--disable-warnings", "--tb=short"]
        suite = Path(__file__).parent
        try:
            status = subprocess.call([sys.executable, "-m", "pytest", suite, *quiet, *options], stdout=sys.stderr)
        except KeyboardInterrupt:  # what has been measured is still printed
            status = 130
        rows = json.loads(kept.read_text())
    if not rows:
        return status or parser.error("none of these ops has these sizes")
    print(markdown(rows))
    if any(row["size"] == "large" for row in rows):
        print(f"\n{roofline(rows)}")
    write_outputs(args, rows, "plot")
    return status


if __name__ == "__main__":
    sys.exit(main())
