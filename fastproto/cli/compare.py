"""Score heads, or groups of checkpoints, on the same episodes, and say whether their differences are more than luck."""

import argparse
import dataclasses
import json
import os
from typing import Any, NamedTuple

from fastproto.cli.file_flags import add_files
from fastproto.cli.models import OWN_CLASS, model_of
from fastproto.cli.options import add_episodes, add_option, defaults_of
from fastproto.settings.evaluation import EPISODE_OPTIONS, EvaluationConfig


class _Run(NamedTuple):
    name: str
    folders: list[str] | None  # None for a head


class _OwnClass(NamedTuple):
    run: str
    path: str


def _named(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name.strip() or not value.strip():
        raise argparse.ArgumentTypeError(f"must be a name, an equals sign and a value; got {text!r}")
    return name, value


def _heads(text: str) -> list[_Run]:
    return [_Run(name.strip(), None) for name in text.split(",") if name.strip()]


def _runs(text: str) -> list[_Run]:
    name, listed = _named(text)
    return [_Run(name, [os.path.expanduser(folder) for folder in listed.split(",") if folder])]


def _models(text: str) -> list[_Run] | list[_OwnClass]:
    return [_OwnClass(*_named(text))] if "=" in text else _heads(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = defaults_of(EvaluationConfig)
    # Both flags fill one list, whose first run is the baseline.
    text = "checkpoints that differ only in their training seed; repeatable, and the first run or head is the baseline"
    parser.add_argument(
        "--run", dest="runs", type=_runs, action="extend", default=[], metavar="NAME=DIR,DIR", help=text
    )
    text = f"heads that need no training; or NAME={OWN_CLASS}, the class of a run's model of your own; repeatable"
    parser.add_argument("--model", dest="runs", type=_models, action="extend", metavar="HEAD,HEAD", help=text)
    parser.add_argument("--encoder", metavar="NAME_OR_FOLDER", help="a Hugging Face model to put the heads on")
    parser.add_argument("--checkpoint", metavar="DIR", help="a trained model to put the heads on")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object in place of Markdown")
    form.add_argument("--latex", action="store_true", help="print a LaTeX table in place of Markdown")
    add_option(parser, defaults, "episodes", "episodes to run")
    add_episodes(parser, defaults)
    add_files(parser, None, with_classes=True)


def run(args: argparse.Namespace) -> None:
    from fastproto.cli.files import in_chosen_classes, read_data
    from fastproto.episodes import compare, distributed

    (examples,) = in_chosen_classes(args, read_data(args))
    names = [*EPISODE_OPTIONS, "descriptions", "encoder", "checkpoint", "device", "precision"]
    options = {name: getattr(args, name) for name in names} | {"progress": not args.quiet}
    with distributed.joined(args.device) as for_this_process:
        comparison = compare(examples, _loaded(args.runs), **options | for_this_process)
    if not distributed.is_first():
        return
    if args.json:
        print(json.dumps(dataclasses.asdict(comparison)))
    else:
        print(comparison.latex() if args.latex else comparison.markdown())


def _loaded(given: list[_Run | _OwnClass]) -> dict[str, Any]:
    classes = dict(x for x in given if isinstance(x, _OwnClass))
    runs = dict(x for x in given if isinstance(x, _Run))
    if len(runs) < sum(isinstance(x, _Run) for x in given):
        raise ValueError("each --run and each head needs a name of its own")
    for name, path in classes.items():
        if not runs.get(name) or ":" not in path:
            raise ValueError(f"--model {name}={path} must be the name of a --run, an equals sign, and {OWN_CLASS}")
    return {
        name: model_of(name) if folders is None else _checkpoints(name, folders, classes.get(name))
        for name, folders in runs.items()
    }


def _checkpoints(name: str, folders: list[str], own_class: str | None) -> list[Any]:
    from fastproto.checkpoint.errors import ModelNeededError
    from fastproto.episodes import Checkpoint

    if len(set(map(os.path.realpath, folders))) < len(folders):
        raise ValueError(f"--run {name} lists a folder twice")
    try:
        return [Checkpoint.load(x, model=model_of(own_class)) for x in folders]
    except ModelNeededError as error:
        raise ValueError(f"{error.problem}; name its class with --model {name}={OWN_CLASS}") from None
