"""Check every op on every back end present against float64, and store which Triton kernels passed."""

import argparse
from collections import Counter

from fastproto.settings.names import OPS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    dtypes = ["float32", "bfloat16", "float16", "float64"]
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS, metavar="OP", help=f"of {', '.join(OPS)} (all)")
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes[:2], help="(float32 bfloat16)")


def run(args: argparse.Namespace) -> None:
    from fastproto.diagnostics.info import describe
    from fastproto.diagnostics.survey import HEADER, survey

    print(describe(), "", HEADER, sep="\n", flush=True)
    counts: Counter[str] = Counter()
    for row in survey(args.ops, args.dtypes):
        print(row, flush=True)
        counts[row.result] += 1
    print(f"\n{counts['pass']} passed, {counts['FAIL']} failed")
    if counts["FAIL"]:
        raise ValueError("some kernels are wrong on this machine; please report the output above")
    if not counts["pass"]:
        raise ValueError("no back end with kernels can run here, so nothing was checked; the reasons are above")
