"""Draw a model's attention weights in one episode, as an HTML page."""

import argparse
import logging

from fastproto.cli.file_flags import add_files
from fastproto.cli.models import model_of
from fastproto.cli.options import add_episodes, add_source, defaults_of
from fastproto.settings.evaluation import QUERIES_ON_A_PAGE, EvaluationConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="FILE", help="the page to write, such as episode.html")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    add_source(parser, with_shortlist=False, in_episodes=True, head="proto")
    add_episodes(parser, defaults_of(EvaluationConfig) | {"queries": QUERIES_ON_A_PAGE}, only_one=True)
    add_files(parser, None, with_classes=True)


def run(args: argparse.Namespace) -> None:
    from fastproto.cli.files import claiming, in_chosen_classes, read_data
    from fastproto.data.writing import write_text
    from fastproto.episodes.explaining.run import OPTIONS, explain

    with claiming(args, args.out):
        (examples,) = in_chosen_classes(args, read_data(args))
        keywords = {name: getattr(args, name) for name in OPTIONS} | {"model": model_of(args.model)}
        write_text(args.out, explain(examples, **keywords))
    logging.getLogger("fastproto").info(f"wrote {args.out}")
