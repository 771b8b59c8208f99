"""Measure a checkpoint's accuracy on random episodes."""

import argparse
import dataclasses
import json

from fastproto.cli.options import add_option, add_shared, examples_of, keywords_for
from fastproto.episodes import evaluate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", required=True, metavar="DIR", help="a folder written by `fastproto train`")
    add_option(parser, evaluate, "episodes", "episodes to run")
    add_shared(parser, evaluate)
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> None:
    report = evaluate(examples_of(args), **keywords_for(evaluate, args))
    print(json.dumps(dataclasses.asdict(report)) if args.json else report)
