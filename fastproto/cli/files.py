"""Reads the data files that a command's flags name."""

import argparse
from typing import Any

from fastproto.data import select_classes
from fastproto.data.formats.options import ReadOptions
from fastproto.data.reading import read_with


def read_options(args: argparse.Namespace, split_argument: str = "split") -> ReadOptions:
    """Each file has a flag of its own for the split, and shares the others."""
    split = getattr(args, split_argument)
    return ReadOptions(args.text_column, args.label_column, split, not args.no_header, split_argument=split_argument)


def read_data(args: argparse.Namespace) -> list[Any]:
    return read_with(read_options(args), *args.data)


def read_support(args: argparse.Namespace) -> list[Any]:
    return read_with(read_options(args, "support_split"), *args.support or [])


def in_chosen_classes(args: argparse.Namespace, *sets: list[Any]) -> list[list[Any]]:
    """Each set of examples, cut down by `--classes` and `--exclude-classes`."""
    pooled = [example for examples in sets for example in examples]
    labels = {example.label for example in select_classes(pooled, args.classes, args.exclude_classes)}
    return [[example for example in examples if example.label in labels] for examples in sets]
