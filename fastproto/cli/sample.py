"""Write a small synthetic data set, for trying the other commands."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="gets synthetic_train.json and synthetic_test.json")
    parser.add_argument("--overwrite", action="store_true", help="replace files of those names that hold other data")


def run(args: argparse.Namespace) -> None:
    from fastproto.data import synthetic_sample, write_fewrel
    from fastproto.data.formats.fewrel import fewrel_json
    from fastproto.data.writing import check_new

    args.folder.mkdir(parents=True, exist_ok=True)
    paths = [args.folder / f"synthetic_{part}.json" for part in ("train", "test")]
    files = dict(zip(paths, synthetic_sample(), strict=True))
    for path, examples in files.items():
        is_the_same = path.is_file() and path.read_bytes() == fewrel_json(examples).encode()
        check_new(path, args.overwrite or is_the_same)
    for path, examples in files.items():
        write_fewrel(path, examples)
        print(f"wrote {len(examples)} synthetic sentences to {path}")
