"""The flags that commands share. Their defaults are those of the Python functions."""

import argparse
import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastproto.cli.models import add_model, model_of
from fastproto.cli.spelling import flag_of
from fastproto.settings.names import HEADS_FOR_EPISODES, PRECISIONS
from fastproto.settings.sizes import parsed

Parser = argparse.ArgumentParser
Flags = Any  # a parser, or a group of its flags
Function = Callable[..., Any]  # or a dataclass; what a command hands its flags to, as keywords
Defaults = Mapping[str, Any]


class _StoreOnce(argparse.Action):
    """argparse would keep the last of several values, and drop the others in silence."""

    def __call__(self, parser: Parser, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        given = vars(namespace).setdefault("given_flags", set())
        if self.dest in given:
            raise argparse.ArgumentError(self, "may be given only once")
        given.add(self.dest)
        setattr(namespace, self.dest, values)


def refuse_repeats(parser: Parser) -> None:
    """Applies to the flags with one value that are added from here on."""
    parser.register("action", None, _StoreOnce)


def defaults_of(config: Any) -> dict[str, Any]:
    """Those of a dataclass's fields."""
    return {field.name: field.default for field in dataclasses.fields(config)}


def add_option(parser: Parser, defaults: Defaults, name: str, text: str, parse: Any = None) -> None:
    """Adds the flag for a keyword argument. `parse` is its type, if the default does not show it."""
    default = defaults[name]
    if default is False:
        parser.add_argument(flag_of(name), action="store_true", help=text)
        return
    parse = parse or type(default)
    metavar = {int: "N", float: "X"}.get(parse, name.upper())
    text = text if default is None else f"{text} ({default})"
    parser.add_argument(flag_of(name), type=parse, default=default, metavar=metavar, help=text)


def _size_or_all(text: str) -> int | range | str:
    return text if text == "all" else parsed(text)


def _add_episode_setting(parser: Parser, defaults: Defaults, name: str, text: str, several: bool) -> None:
    default = defaults[name]
    parse: Any = {"way": _size_or_all, "shot": _size_or_all if several else parsed, "noise": float}[name]

    def value(text: str) -> Any:
        try:
            return [parse(part) for part in text.split(",")] if several else parse(text)
        except ValueError:
            expected = "a number" if parse is float else "a whole number, or a range such as 1..10"
            raise argparse.ArgumentTypeError(f"must be {expected}; got {text!r}") from None

    text += f" ({default}); commas separate several" if several else f" ({default})"
    metavar = "X" if parse is float else "N"
    parser.add_argument(flag_of(name), type=value, default=str(default), metavar=metavar, help=text)


def with_lists_joined(argv: Sequence[str]) -> list[str]:
    """Turns `--shot 1 5` into `--shot 1,5`. argparse would take a file's name after them for a further value."""
    joined: list[str] = []
    for word in argv:
        continues = len(joined) > 1 and joined[-2] in ("--way", "--shot", "--noise")
        if continues and re.fullmatch(r"all|[\d.]*\d", word) and not os.path.exists(word):
            word = f"{joined.pop().rstrip(',')},{word}"
        joined.append(word)
    return joined


def add_running(parser: Parser) -> None:
    """Where and how the model runs."""
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1, ... (cpu)")
    text = "of a pretrained encoder's arithmetic; it is not saved with the model (float32)"
    parser.add_argument("--precision", choices=PRECISIONS, help=text)
    parser.add_argument("--quiet", action="store_true", help="no progress on standard error")


def add_classifier(parser: Parser, support: str, in_episodes: bool = False) -> None:
    """What `evaluate` and `predict` classify with."""
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--classifier", metavar="FILE", help="one that `fastproto fit` saved")
    either.add_argument("--support", action="append", metavar="FILE", help=f"{support}; repeatable")
    add_source(parser, in_episodes=in_episodes)


def add_source(
    parser: Parser, with_shortlist: bool = True, in_episodes: bool = False, head: str = "the best by leave-one-out"
) -> None:
    """The encoder and the head. `head` names the one that is taken if there is no checkpoint."""
    parser.add_argument("--checkpoint", metavar="DIR", help="a folder written by `fastproto train`")
    text = "a Hugging Face model (all-MiniLM-L6-v2, a multilingual one, or DINOv2-small)"
    text += "; or where a saved model's encoder has moved"
    parser.add_argument("--encoder", metavar="NAME_OR_FOLDER", help=text)
    add_model(
        parser, f"by default the checkpoint's, or else {head}", unlisted=() if in_episodes else HEADS_FOR_EPISODES
    )
    if with_shortlist:
        text = "mlman: score only the M classes whose mean token state is nearest; faster, but approximate"
        parser.add_argument("--shortlist", type=int, metavar="M", help=text)


def given_flags(args: argparse.Namespace) -> set[str]:
    """The names of those with one value."""
    return set(getattr(args, "given_flags", ()))


def refuse_flags(args: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    """Raises if one of these was given, where it would be ignored."""
    for name in names:
        if name in given_flags(args) or getattr(args, name) is True:
            raise ValueError(f"{flag_of(name)} {reason}")


def add_descriptions(parser: Flags) -> None:
    text = "a text for each label, as one more shot: a table, or a JSON object such as FewRel's pid2name.json"
    parser.add_argument("--descriptions", metavar="FILE", help=text)


def add_na_threshold(parser: Flags) -> None:
    text = "a best logit below this means none of the above; by default the one that gives --na-rate of such answers"
    parser.add_argument("--na-threshold", type=float, metavar="X", help=text)


def add_episodes(parser: Parser, defaults: Defaults, several: bool = False, only_one: bool = False) -> None:
    """What a command draws episodes from, and how.

    Args:
        several: a setting takes a list of values.
        only_one: the command draws one episode, which has fixed sizes and a class for every query.
    """
    text = "files or folders of labelled texts, vectors or images, in any format that --format lists; they are pooled"
    parser.add_argument("data", nargs="+", metavar="DATA", help=text)
    text = "classes an episode, or all" if only_one else "classes an episode, a range such as 5..50, or all"
    _add_episode_setting(parser, defaults, "way", text, several)
    text = "support examples a class" if only_one else "support examples a class, or a range such as 1..10"
    text += ", or all of --support" * several
    _add_episode_setting(parser, defaults, "shot", text, several)
    add_option(parser, defaults, "queries", "queries a class")
    text = "draw the classes' shares of the queries from a Dirichlet distribution of this concentration, such as 2"
    add_option(parser, defaults, "dirichlet", text, float)
    text = "the chance that a shot comes from a class outside the episode"
    _add_episode_setting(parser, defaults, "noise", text, several)
    add_descriptions(parser)
    if not only_one:
        add_option(parser, defaults, "na_rate", "the share of the queries that are none of the episode's classes")
    add_option(parser, defaults, "seed", "the same seed gives the same result")
    add_option(parser, defaults, "drop_small_classes", "leave out classes with too few examples for an episode")
    add_running(parser)


def keywords_for(function: Function, args: argparse.Namespace) -> dict[str, Any]:
    """The parsed flags that `function` takes under the same name, with `model` and `progress`."""
    taken = inspect.signature(function).parameters
    keywords = {name: value for name, value in vars(args).items() if name in taken}
    return keywords | {"model": model_of(args.model), "progress": not args.quiet}
