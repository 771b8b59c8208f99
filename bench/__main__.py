"""Times every op beside its baselines, and prints the tables."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import quick
from bench.options import add_options, add_outputs, check_options, write_outputs
from fastproto.benchmarks.table import OWN, markdown, roofline
from fastproto.data.writing import replacing


def _by_pytest(args: argparse.Namespace, kept: Path) -> int:
    options = ["--ops", *args.ops, "--sizes", *args.sizes, f"--visits={args.visits}", f"--rows={kept}"]
    options += ["--dtypes", *args.dtypes]
    options += ["--no-compile"] * args.no_compile + (["--devices", *args.devices] if args.devices else [])
    quiet = ["-qq", "-rN", "--benchmark-quiet", "--disable-warnings", "--tb=short"]
    return subprocess.call([sys.executable, "-m", "pytest", Path(__file__).parent, *quiet, *options], stdout=sys.stderr)


def _quickly(args: argparse.Namespace, kept: Path) -> int:
    rows = []
    for row in quick.rows(args):
        rows.append(row)
        with replacing(kept, "w") as file:
            json.dump(rows, file, indent=1)
    return int(any(row[kind]["mark"] for row in rows for kind in OWN if kind in row))


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add_options(parser.add_argument)
    add_outputs(parser.add_argument)
    parser.add_argument("--quick", action="store_true", help="run slow contenders once, and leave out torch.compile")
    args = parser.parse_args()
    check_options(parser, args)

    with tempfile.TemporaryDirectory() as folder:
        kept = (args.json or Path(folder, "rows.json")).resolve()
        kept.write_text("[]")
        try:
            status = (_quickly if args.quick else _by_pytest)(args, kept)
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
