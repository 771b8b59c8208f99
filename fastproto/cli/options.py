"""The options that `train` and `evaluate` share. Their defaults are those of the Python functions."""

import argparse
import inspect
from collections.abc import Callable
from typing import Any

from fastproto.data import Example, read_examples, select_classes


def add_option(parser: argparse.ArgumentParser, function: Callable[..., Any], name: str, text: str) -> None:
    """Adds the flag for a keyword argument of `function`."""
    default = inspect.signature(function).parameters[name].default
    flag = "--" + name.replace("_", "-")
    if default is False:
        parser.add_argument(flag, action="store_true", help=text)
    else:
        metavar = "N" if isinstance(default, int) else "X"
        parser.add_argument(flag, type=type(default), default=default, metavar=metavar, help=f"{text} ({default})")


def add_shared(parser: argparse.ArgumentParser, function: Callable[..., Any]) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="FewRel JSON or SemEval-style text; files are pooled")
    for flag, verb in [("--classes", "use only"), ("--exclude-classes", "leave out")]:
        text = f"{verb} these classes: labels, a data file, or a file with a label a line"
        parser.add_argument(flag, nargs="+", action="extend", metavar="LABEL_OR_FILE", help=text)
    add_option(parser, function, "way", "classes an episode")
    add_option(parser, function, "shot", "support sentences a class")
    add_option(parser, function, "queries", "query sentences a class")
    add_option(parser, function, "noise", "the chance that a shot comes from a class outside the episode")
    add_option(parser, function, "seed", "the same seed gives the same result")
    add_option(parser, function, "drop_small_classes", "leave out classes with too few sentences for an episode")
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1, ... (cpu)")
    parser.add_argument("--quiet", action="store_true", help="no progress on standard error")


def examples_of(args: argparse.Namespace) -> list[Example]:
    return select_classes(read_examples(*args.data), args.classes, args.exclude_classes)


def keywords_for(function: Callable[..., Any], args: argparse.Namespace) -> dict[str, Any]:
    """The parsed options that `function` takes under the same name."""
    taken = inspect.signature(function).parameters
    return {"progress": not args.quiet, **{name: value for name, value in vars(args).items() if name in taken}}
