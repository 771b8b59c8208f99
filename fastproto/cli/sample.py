"""Write a small synthetic data set, for trying the other commands."""

import argparse
from pathlib import Path

from fastproto.data import synthetic_sample, write_fewrel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="gets synthetic_train.json and synthetic_test.json")


def run(args: argparse.Namespace) -> None:
    args.folder.mkdir(parents=True, exist_ok=True)
    for part, examples in zip(("train", "test"), synthetic_sample(), strict=True):
        path = args.folder / f"synthetic_{part}.json"
        write_fewrel(path, examples)
        print(f"wrote {len(examples)} synthetic sentences to {path}")
