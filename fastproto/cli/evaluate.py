"""Measure accuracy: of a saved classifier on every row, or of a model or a head on random episodes."""

import argparse
import dataclasses
import json
from collections.abc import Iterable
from typing import Any

from fastproto.cli.file_flags import add_files
from fastproto.cli.options import (
    add_classifier,
    add_episodes,
    add_na_threshold,
    add_option,
    defaults_of,
    given_flags,
    keywords_for,
    refuse_flags,
)
from fastproto.settings.evaluation import EPISODE_OPTIONS, EvaluationConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = defaults_of(EvaluationConfig)
    add_classifier(parser, "draw the shots from here, and score every row of DATA", in_episodes=True)
    add_option(parser, defaults, "episodes", "episodes to run")
    add_episodes(parser, defaults, several=True)
    add_na_threshold(parser)
    parser.add_argument(
        "--table", action="store_true", help="print one table; by default of 5- and 10-way, 1 and 5 shots"
    )
    add_option(parser, defaults, "top_k", "also report how often the class is among this many, if there are more")
    parser.add_argument("--out-of-scope", metavar="LABEL", help="with --classifier: the label of rows of no class")
    parser.add_argument(
        "--json",
        action="store_true",
        help="print each report as one JSON object, with the fields of fastproto.episodes.Report",
    )
    parser.add_argument("--per-class", metavar="FILE", help="write each class's results: .csv, .tsv, .jsonl or .json")
    parser.add_argument("--plot", metavar="FILE", help="draw accuracy against way, shot or noise: .png, .svg or .pdf")
    parser.add_argument("--confusion", metavar="FILE", help="draw the confusion matrix: .png, .svg or .pdf")
    parser.add_argument(
        "--save-episodes", metavar="FILE", help="write the episodes and answers, in FewRel's test format"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace those files")
    add_files(parser, "support")


def run(args: argparse.Namespace) -> None:
    from fastproto.cli.files import claiming
    from fastproto.episodes import distributed
    from fastproto.episodes.evaluation.sweep import STANDARD

    if args.table:
        vars(args).update({name: values for name, values in STANDARD.items() if name not in given_flags(args)})
    _check_flags(args)
    outputs = [args.plot, args.per_class, args.confusion, args.save_episodes] if distributed.is_first() else []
    with claiming(args, *outputs):
        _evaluate(args)


def _check_flags(args: argparse.Namespace) -> None:
    from fastproto.episodes.evaluation.pictures import check_picture, check_plot

    if args.classifier is not None or "all" in args.shot:
        unused = ["table", "episodes", "queries", "noise", "na_rate", "na_threshold", "drop_small_classes", "plot"]
        unused += ["dirichlet", "save_episodes", *(name for name in ("way", "shot") if getattr(args, name) != ["all"])]
        refuse_flags(args, unused, "is for episodes; --classifier and --shot all score every row once")
    if args.classifier is None:
        refuse_flags(args, ["out_of_scope"], "needs --classifier")
    else:
        refuse_flags(args, ["descriptions"], "does not apply to a saved classifier; `fastproto fit --add` takes them")
    if args.support:
        refuse_flags(args, ["save_episodes"], "does not go with --support")
    settings = len(args.way) * len(args.shot) * len(args.noise)
    if settings > 1:
        refuse_flags(args, ["confusion", "save_episodes"], "needs one value each of --way, --shot and --noise")
    if args.plot is not None:
        check_plot(args.plot, settings)
    if args.confusion is not None:
        check_picture(args.confusion)


def _evaluate(args: argparse.Namespace) -> None:
    from fastproto.cli.files import in_case_of, in_chosen_classes, load_classifier, read_data, read_support
    from fastproto.data import read_descriptions
    from fastproto.episodes import Report, distributed, evaluate_classifier, save_episodes
    from fastproto.episodes.evaluation.sweep import AXES, sweep

    classifier = None if args.classifier is None else load_classifier(args.classifier, args)
    support = read_support(args)
    columns = support.columns if classifier is None else classifier.snapshot().contents.columns
    examples, support = in_chosen_classes(args, read_data(args, columns), support)
    keywords = keywords_for(EvaluationConfig, args)
    keywords["descriptions"] = None if args.descriptions is None else read_descriptions(args.descriptions)
    keywords["support"] = support if args.support else None
    if args.save_episodes is not None and distributed.is_first():
        setting = {name: keywords[name][0] if name in AXES else keywords[name] for name in EPISODE_OPTIONS}
        save_episodes(args.save_episodes, examples, **setting)
    reports: list[Report] = []
    with distributed.joined(args.device) as for_this_process:
        if classifier is None:
            found: Iterable[Report] = sweep(examples, **keywords | for_this_process)
        else:
            options = {name: keywords[name] for name in ("top_k", "progress")}
            examples = in_case_of(classifier.classes_.tolist(), examples, args)
            found = [evaluate_classifier(examples, classifier, out_of_scope=args.out_of_scope, **options)]
        for report in found:
            if distributed.is_first() and (args.json or not args.table):
                if reports and not args.json:
                    print()
                print(json.dumps(dataclasses.asdict(report)) if args.json else report, flush=True)
            reports.append(report)
    if distributed.is_first():
        _write_summaries(args, reports, keywords["descriptions"])


def _write_summaries(args: argparse.Namespace, reports: list[Any], descriptions: dict[str, str] | None) -> None:
    from fastproto.data.writing import write_rows
    from fastproto.episodes.evaluation.pictures import plot, plot_confusion
    from fastproto.episodes.evaluation.sweep import table

    if args.table and not args.json:
        print(table(reports))
    if args.confusion is not None:
        plot_confusion(reports[0], args.confusion, descriptions)
    if args.per_class is not None:
        rows = ({**row, "way": x.way, "shot": x.shot, "noise": x.noise} for x in reports for row in x.per_class)
        write_rows(args.per_class, rows)
    if args.plot is not None:
        plot(reports, args.plot)
