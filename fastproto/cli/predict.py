"""Classify the rows of a file by a few labelled examples of each class."""

import argparse
import logging
import sys

from fastproto.cli.files import in_chosen_classes, read_options, read_support
from fastproto.cli.options import add_classifier, add_files, add_option, add_running, keywords_for
from fastproto.data.reading import stream_queries
from fastproto.data.writing import check_new, write_rows
from fastproto.episodes import predict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="QUERIES", help="CSV, TSV, JSON lines, JSON, a text a line, or vectors")
    add_classifier(parser, "the labelled examples", required=True)
    add_option(parser, predict, "top_k", "classes to give for each row")
    add_option(parser, predict, "reject_below", "a best score, from 0 to 1, under which no class is given")
    parser.add_argument("--reject-label", default="none of these", metavar="TEXT", help="given instead (none of these)")
    parser.add_argument("--out", metavar="FILE", help=".csv, .tsv, .jsonl or .json; by default CSV on standard output")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    add_files(parser)
    add_running(parser)


def run(args: argparse.Namespace) -> None:
    if args.out is not None:
        check_new(args.out, args.overwrite)
    queries = stream_queries(args.data, read_options(args))
    (support,) = in_chosen_classes(args, read_support(args))
    keywords = keywords_for(predict, args)
    keywords["support"] = support
    keywords["progress"] &= args.out is not None or not sys.stdout.isatty()  # a bar would break up the rows
    count = write_rows(args.out, predict(queries, **keywords))
    if args.out is not None:
        logging.getLogger("fastproto").info(f"wrote {count} rows to {args.out}")
