"""The options that commands share. Their defaults are those of the Python functions."""

import argparse
import inspect
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from fastproto.data import select_classes
from fastproto.data.columns import Layout
from fastproto.data.reading import read_with
from fastproto.episodes.loading import MODEL_NAMES
from fastproto.models.pretrained import PRECISIONS


def add_option(parser: argparse.ArgumentParser, function: Callable[..., Any], name: str, text: str) -> None:
    """Adds the flag for a keyword argument of `function`."""
    default = inspect.signature(function).parameters[name].default
    flag = "--" + name.replace("_", "-")
    if default is False:
        parser.add_argument(flag, action="store_true", help=text)
    else:
        metavar = "N" if isinstance(default, int) else "X"
        parser.add_argument(flag, type=type(default), default=default, metavar=metavar, help=f"{text} ({default})")


def _way(text: str) -> int | str:
    return text if text == "all" else int(text)


def _add_setting(
    parser: argparse.ArgumentParser, function: Callable[..., Any], name: str, text: str, several: bool
) -> None:
    default = inspect.signature(function).parameters[name].default
    one = _way if name == "way" else type(default)

    def value(text: str) -> Any:
        return [one(part) for part in text.split(",")] if several else one(text)

    text += f" ({default})" + "; several may be given" * several
    parser.add_argument(f"--{name}", type=value, default=str(default), metavar="X" if one is float else "N", help=text)


def with_lists_joined(argv: Sequence[str]) -> list[str]:
    """Turns `--shot 1 5` into `--shot 1,5`. argparse would take a file's name after them for a further value."""
    joined: list[str] = []
    for word in argv:
        continues = len(joined) > 1 and joined[-2] in ("--way", "--shot", "--noise")
        if continues and re.fullmatch(r"all|[\d.]*\d", word) and not os.path.exists(word):
            word = f"{joined.pop().rstrip(',')},{word}"
        joined.append(word)
    return joined


def add_files(parser: argparse.ArgumentParser) -> None:
    for name in ("text", "label"):
        parser.add_argument(f"--{name}-column", metavar="NAME", help="a name, or a number from 1; by default guessed")
    parser.add_argument("--no-header", action="store_true", help="a table's first row is data")
    parser.add_argument("--split", metavar="NAME", help="the part of a file that has several, such as test or val,test")
    for flag, verb in [("--classes", "use only"), ("--exclude-classes", "leave out")]:
        text = f"{verb} these classes: labels, a data file, or a file with a label a line"
        parser.add_argument(flag, nargs="+", action="extend", metavar="LABEL_OR_FILE", help=text)


def add_running(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1, ... (cpu)")
    parser.add_argument("--precision", choices=PRECISIONS, help="of a pretrained encoder's arithmetic (float32)")
    parser.add_argument("--quiet", action="store_true", help="no progress on standard error")


def add_classifier(parser: argparse.ArgumentParser, support: str, required: bool) -> None:
    """What `evaluate` and `predict` classify with."""
    parser.add_argument("--support", action="append", required=required, metavar="FILE", help=f"{support}; repeatable")
    parser.add_argument("--support-split", metavar="NAME", help="as --split, for that file")
    parser.add_argument("--checkpoint", metavar="DIR", help="a folder written by `fastproto train`")
    text = "a Hugging Face model (all-MiniLM-L6-v2, if there is no checkpoint)"
    parser.add_argument("--encoder", metavar="NAME_OR_FOLDER", help=text)
    text = "by default the checkpoint's, or else the best by leave-one-out; the last three need a checkpoint"
    parser.add_argument("--model", choices=MODEL_NAMES, help=text)
    parser.add_argument(
        "--shortlist", type=int, metavar="M", help="mlman: score only the M nearest classes; approximate"
    )


def add_shared(parser: argparse.ArgumentParser, function: Callable[..., Any], several: bool = False) -> None:
    """What `train` and `evaluate` draw episodes from, and how."""
    text = "CSV, TSV, JSON lines, JSON, SemEval-style text, or vectors (.npz, safetensors); files are pooled"
    parser.add_argument("data", nargs="+", metavar="DATA", help=text)
    add_files(parser)
    _add_setting(parser, function, "way", "classes an episode, or all", several)
    _add_setting(parser, function, "shot", "support sentences a class", several)
    add_option(parser, function, "queries", "query sentences a class")
    _add_setting(parser, function, "noise", "the chance that a shot comes from a class outside the episode", several)
    add_option(parser, function, "seed", "the same seed gives the same result")
    add_option(parser, function, "drop_small_classes", "leave out classes with too few sentences for an episode")
    add_running(parser)


def layout_of(args: argparse.Namespace, split: str = "split") -> Layout:
    flag = "--" + split.replace("_", "-")
    return Layout(args.text_column, args.label_column, getattr(args, split), not args.no_header, split_flag=flag)


def examples_of(args: argparse.Namespace, *more: list[Any]) -> list[list[Any]]:
    """The data files' examples and any `more`, each cut down to the chosen classes."""
    return chosen(args, read_with(layout_of(args), *args.data), *more)


def chosen(args: argparse.Namespace, *sets: list[Any]) -> list[list[Any]]:
    labels = {x.label for x in select_classes([x for some in sets for x in some], args.classes, args.exclude_classes)}
    return [[example for example in some if example.label in labels] for some in sets]


def support_of(args: argparse.Namespace) -> list[Any]:
    return read_with(layout_of(args, "support_split"), *args.support or [])


def keywords_for(function: Callable[..., Any], args: argparse.Namespace) -> dict[str, Any]:
    """The parsed options that `function` takes under the same name."""
    taken = inspect.signature(function).parameters
    return {"progress": not args.quiet, **{name: value for name, value in vars(args).items() if name in taken}}
