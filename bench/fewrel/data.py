"""FewRel's relations in three disjoint sets, which every study in this folder uses."""

import argparse
import functools
import random
from pathlib import Path
from typing import Any, NamedTuple

from fastproto.data import WordVectors, read_examples, read_vectors, select_classes

HELD_OUT = 8  # training relations that choose the settings and the checkpoint, and are not trained on


class Relations(NamedTuple):
    training: list[Any]
    held_out: list[Any]
    reported: list[Any]


def add_flags(parser: argparse.ArgumentParser, out: str, with_vectors: bool = True) -> None:
    text = "FewRel's training relations; any that --test has are left out"
    parser.add_argument("--train", type=Path, nargs="+", required=True, metavar="FILE", help=text)
    parser.add_argument("--test", type=Path, required=True, metavar="FILE", help="the relations to report on")
    if with_vectors:
        parser.add_argument("--vectors", type=Path, required=True, metavar="FILE", help="GloVe")
    parser.add_argument("--out", type=Path, default=Path(out), metavar="DIR", help=f"({out})")
    parser.add_argument("--device", default="cpu", help="(cpu)")


@functools.cache
def read_relations(training: tuple[Path, ...], test: Path) -> Relations:
    reported = read_examples(test)
    pool = select_classes(read_examples(*training), exclude=test)
    relations = sorted({example.label for example in pool})
    if len(relations) < HELD_OUT + 21:
        raise ValueError(f"--train needs {HELD_OUT + 21} relations that are not in --test, and has {len(relations)}")
    held = random.Random(0).sample(relations, HELD_OUT)
    return Relations(select_classes(pool, exclude=held), select_classes(pool, held), reported)


@functools.cache
def read_word_vectors(path: Path) -> WordVectors:
    return read_vectors(path)
