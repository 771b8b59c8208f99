"""Classify a file's rows by a saved classifier or by a few labelled examples; or answer FewRel's episodes."""

import argparse
import dataclasses
import functools
import json
import logging
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from fastproto.cli.file_flags import FLAGS, add_files
from fastproto.cli.options import (
    add_classifier,
    add_descriptions,
    add_na_threshold,
    add_option,
    add_running,
    defaults_of,
    keywords_for,
    refuse_flags,
)
from fastproto.settings.evaluation import AnswerConfig

if TYPE_CHECKING:
    from fastproto.data.formats.options import ColumnNames


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = defaults_of(AnswerConfig)
    text = "texts, vectors or images, in any format that --format lists; or - to answer each line of standard input"
    text += "; or, with neither --classifier nor --support, a file of FewRel's test episodes"
    parser.add_argument("data", metavar="QUERIES", help=text)
    add_classifier(parser, "the labelled examples")
    add_option(parser, defaults, "top_k", "classes to give for each row")
    text = "a best score, from 0 to 1, under which no class is given; by default only a --classifier's thresholds apply"
    parser.add_argument("--reject-below", type=float, default=defaults["reject_below"], metavar="X", help=text)
    add_option(parser, defaults, "reject_label", "given instead")
    text = "columns of QUERIES to copy into the output, such as an id"
    parser.add_argument("--keep-columns", nargs="+", action="extend", metavar="NAME", help=text)
    parser.add_argument("--out", metavar="FILE", help=".csv, .tsv, .jsonl or .json; by default CSV on standard output")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    text = "with --support: quote the nearest example's text, instead of giving its row"
    parser.add_argument("--keep-texts", action="store_true", help=text)
    parser.add_argument("--cache-queries", action="store_true", help="keep the queries' vectors in the cache too")
    episodes = parser.add_argument_group("a file of episodes")
    add_descriptions(episodes)
    episodes.add_argument("--na-rate", type=float, default=0.0, metavar="X", help="the share that is none of the above")
    add_na_threshold(episodes)
    add_files(parser, "support")
    add_running(parser)


def run(args: argparse.Namespace) -> None:
    from fastproto.cli.files import claiming

    with claiming(args, args.out):
        (_predict if args.classifier or args.support else _predict_episodes)(args)


def _predict_episodes(args: argparse.Namespace) -> None:
    from fastproto.data.writing import write_text
    from fastproto.episodes import predict_episodes

    if args.data == "-":
        raise ValueError("standard input needs --classifier or --support")
    unused = ["top_k", "reject_below", "reject_label", "cache_queries", "keep_texts", *FLAGS]
    refuse_flags(args, unused, "needs --classifier or --support")
    if args.keep_columns or args.classes or args.exclude_classes:
        raise ValueError("--keep-columns, --classes and --exclude-classes need --classifier or --support")
    answers = predict_episodes(args.data, **keywords_for(predict_episodes, args))
    write_text(args.out, json.dumps(answers) + "\n")
    if args.out is not None:
        logging.getLogger("fastproto").info(f"wrote {len(answers)} answers to {args.out}")


def _predict(args: argparse.Namespace) -> None:
    from fastproto.cli.files import main_options
    from fastproto.data.kept_columns import with_kept_columns
    from fastproto.data.reading import queries_of_lines, stream_queries
    from fastproto.data.writing import write_rows

    refuse_flags(args, ["descriptions", "na_rate", "na_threshold"], "is for a file of episodes; see `fastproto fit`")
    kept = tuple(name for names in args.keep_columns or [] for name in names.split(","))
    options = dataclasses.replace(main_options(args), keep_columns=kept)
    answerer, columns = _answerer(args)
    options = dataclasses.replace(options, remembered=columns)
    is_live = args.data == "-"
    queries = queries_of_lines(sys.stdin.buffer, options) if is_live else stream_queries(args.data, options)
    # A bar would break up the rows on a terminal.
    progress = not args.quiet and not is_live and (args.out is not None or not sys.stdout.isatty())
    answer = functools.partial(answerer, progress=progress, **({"queries_at_once": 1} if is_live else {}))
    count = write_rows(args.out, with_kept_columns(queries, answer) if kept else answer(queries), flush=is_live)
    if args.out is not None:
        logging.getLogger("fastproto").info(f"wrote {count} rows to {args.out}")


def _answerer(args: argparse.Namespace) -> tuple[Callable[..., Iterator[dict[str, Any]]], "ColumnNames"]:
    """What answers queries, and the columns that its examples came from."""
    from fastproto.cli.files import in_chosen_classes, load_classifier, read_support
    from fastproto.episodes import predict

    if args.classifier is None:
        (support,) = in_chosen_classes(args, read_support(args))
        keywords = keywords_for(predict, args)
        keywords["support"] = support
        return functools.partial(predict, **keywords), support.columns
    if args.classes or args.exclude_classes:
        raise ValueError("a saved classifier has its classes; `fastproto fit --remove` takes some out")
    refuse_flags(args, ["keep_texts"], "needs --support; a saved classifier has texts if it was fitted with that flag")
    reject_below = args.reject_below if "reject_below" in args.given_flags else None
    classifier = load_classifier(args.classifier, args)
    keywords = {"top_k": args.top_k, "reject_label": args.reject_label, "reject_below": reject_below}
    return functools.partial(classifier.classify_stream, **keywords), classifier.snapshot().contents.columns
