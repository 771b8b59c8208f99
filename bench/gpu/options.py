"""What the programs of `make gpu` share: their options."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from fastproto.benchmarks.arena import LARGEST_ERROR

ROOT = Path(__file__).parents[2]


def add_place_options(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu", metavar="DIR", help="for logs and tables")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU, run what can be run")


def add_run_options(parser: ArgumentParser, seconds: int) -> None:
    add_place_options(parser)
    text = "float32 has TF32 off for every contender, and tf32 has it on (float32 bfloat16)"
    parser.add_argument("--precisions", nargs="+", choices=LARGEST_ERROR, default=["float32", "bfloat16"], help=text)
    parser.add_argument("--seconds", type=float, default=seconds, help=f"stop after this long ({seconds})")


def parse(parser: ArgumentParser) -> Namespace:
    """Also makes the folder for the results."""
    args = parser.parse_args()
    if args.rehearse == torch.cuda.is_available():
        parser.error("there is a GPU to run on" if args.rehearse else "PyTorch sees no GPU; --rehearse runs the rest")
    args.out.mkdir(parents=True, exist_ok=True)
    return args
