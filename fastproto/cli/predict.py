"""Classify the rows of a file by a few labelled examples of each class."""

import argparse
import logging
import sys
from contextlib import nullcontext

from fastproto.cli.file_flags import add_files
from fastproto.cli.options import add_classifier, add_option, add_running, keywords_for
from fastproto.settings.names import PREDICT_DEFAULTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="QUERIES", help="texts or vectors, in any format that --format lists")
    add_classifier(parser, "the labelled examples", required=True)
    add_option(parser, PREDICT_DEFAULTS, "top_k", "classes to give for each row")
    add_option(parser, PREDICT_DEFAULTS, "reject_below", "a best score, from 0 to 1, under which no class is given")
    parser.add_argument("--reject-label", default="none of these", metavar="TEXT", help="given instead (none of these)")
    parser.add_argument("--out", metavar="FILE", help=".csv, .tsv, .jsonl or .json; by default CSV on standard output")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    add_option(parser, PREDICT_DEFAULTS, "cache_queries", "keep the queries' vectors in the cache too")
    add_files(parser, "support")
    add_running(parser)


def run(args: argparse.Namespace) -> None:
    from fastproto.cli.files import input_paths
    from fastproto.data.outputs import check_apart, claiming_file

    check_apart([args.out], input_paths(args))
    with nullcontext() if args.out is None else claiming_file(args.out, args.overwrite):
        _predict(args)


def _predict(args: argparse.Namespace) -> None:
    from fastproto.cli.files import in_chosen_classes, main_options, read_support
    from fastproto.data.reading import stream_queries
    from fastproto.data.writing import write_rows
    from fastproto.episodes import predict

    queries = stream_queries(args.data, main_options(args))
    (support,) = in_chosen_classes(args, read_support(args))
    keywords = keywords_for(predict, args)
    keywords["support"] = support
    keywords["progress"] &= args.out is not None or not sys.stdout.isatty()  # a bar would break up the rows
    count = write_rows(args.out, predict(queries, **keywords))
    if args.out is not None:
        logging.getLogger("fastproto").info(f"wrote {count} rows to {args.out}")
