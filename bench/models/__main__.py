"""Times whole models beside plain eager PyTorch and torch.compile, and prints one table."""

import argparse
import json
import sys
from pathlib import Path

import torch

from bench.models import corpus
from bench.models.jobs import JOBS, contenders
from bench.models.plain import PLAIN
from bench.models.timing import markdown, measure
from bench.options import add_common_options, add_outputs, check_options, devices, write_outputs
from fastproto.benchmarks.arena import allow_tf32


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.models", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=PLAIN, default=list(PLAIN), help="all by default")
    add("--work", nargs="+", choices=["evaluation", "training"], default=["evaluation", "training"], help="both")
    add("--train", nargs="+", type=Path, metavar="FILE", help="relations to train on; by default random sentences")
    add("--test", nargs="+", type=Path, metavar="FILE", help="relations to evaluate on; likewise")
    add(
        "--baseline-share",
        type=float,
        default=0.02,
        metavar="SHARE",
        help="of the episodes, that a baseline runs (0.02)",
    )
    add_common_options(add, visits=3)
    add_outputs(add)
    args = parser.parse_args()
    check_options(parser, args)
    if not 0 < args.baseline_share <= 1:
        parser.error("--baseline-share must be above 0 and at most 1")
    torch.manual_seed(0)
    allow_tf32(False)
    try:
        train = corpus.from_files(args.train) if args.train else corpus.synthetic(64, 500)
        test = corpus.from_files(args.test) if args.test else corpus.synthetic(16, 700)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    rows = []
    for device in devices(args):
        for job in JOBS:
            if job.model in args.models and ("training" if job.training else "evaluation") in args.work:
                print(f"{job.model}: {job.work}", file=sys.stderr)
                data = train if job.training else test
                entrants = contenders(job, data, device, not args.no_compile, args.baseline_share)
                rows.append({**measure(job, entrants, device, args.visits), "data": data.name})
                if args.json:  # at once, so that a run that is cut short loses nothing
                    args.json.write_text(json.dumps(rows, indent=1))
    print(markdown(rows))
    write_outputs(args, rows, "plot_models")
    return 0


if __name__ == "__main__":
    sys.exit(main())
