"""Score groups of checkpoints on the same episodes, and say whether their differences are more than luck."""

import argparse
import dataclasses
import json
import os
from typing import Any

from fastproto.cli.file_flags import add_files
from fastproto.cli.models import OWN_CLASS, model_of
from fastproto.cli.options import add_episodes, add_option, defaults_of
from fastproto.settings.evaluation import EPISODE_OPTIONS, EvaluationConfig


def _named(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name.strip() or not value.strip():
        raise argparse.ArgumentTypeError(f"must be a name, an equals sign and a value; got {text!r}")
    return name, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = defaults_of(EvaluationConfig)
    text = "checkpoints that differ only in their training seed; repeat it, and the first is the baseline"
    parser.add_argument(
        "--run", dest="runs", type=_named, action="append", required=True, metavar="NAME=DIR,DIR", help=text
    )
    text = "the class of a run's model, if it is one of your own; repeatable"
    parser.add_argument("--model", type=_named, action="append", default=[], metavar=f"NAME={OWN_CLASS}", help=text)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object in place of Markdown")
    form.add_argument("--latex", action="store_true", help="print a LaTeX table in place of Markdown")
    add_option(parser, defaults, "episodes", "episodes to run")
    add_episodes(parser, defaults)
    add_files(parser, None, with_classes=True)


def run(args: argparse.Namespace) -> None:
    from fastproto.cli.files import in_chosen_classes, read_data
    from fastproto.episodes import compare

    (examples,) = in_chosen_classes(args, read_data(args))
    options = {name: getattr(args, name) for name in [*EPISODE_OPTIONS, "descriptions", "device", "precision"]}
    comparison = compare(examples, _checkpoints(args), progress=not args.quiet, **options)
    if args.json:
        print(json.dumps(dataclasses.asdict(comparison)))
    else:
        print(comparison.latex() if args.latex else comparison.markdown())


def _checkpoints(args: argparse.Namespace) -> dict[str, list[Any]]:
    from fastproto.checkpoint.errors import ModelNeededError
    from fastproto.episodes import Checkpoint

    classes = dict(args.model)
    if len(dict(args.runs)) < len(args.runs):
        raise ValueError("each --run needs a name of its own")
    for name, path in classes.items():
        if name not in dict(args.runs) or ":" not in path:
            raise ValueError(f"--model {name}={path} must be the name of a --run, an equals sign, and {OWN_CLASS}")
    runs = {}
    for name, listed in args.runs:
        folders = [os.path.expanduser(folder) for folder in listed.split(",") if folder]
        if len(set(map(os.path.realpath, folders))) < len(folders):
            raise ValueError(f"--run {name} lists a folder twice")
        try:
            runs[name] = [Checkpoint.load(folder, model=model_of(classes.get(name))) for folder in folders]
        except ModelNeededError as error:
            raise ValueError(f"{error.problem}; name its class with --model {name}={OWN_CLASS}") from None
    return runs
