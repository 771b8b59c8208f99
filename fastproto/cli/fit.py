"""Make a classifier from labelled examples and save it, or change a saved one."""

import argparse
import dataclasses
import json
import logging
import os
from typing import TYPE_CHECKING, Any

from fastproto.cli.file_flags import add_files
from fastproto.cli.options import add_running, add_source, keywords_for, refuse_flags

if TYPE_CHECKING:
    from fastproto.classifier.estimator import FewShotClassifier


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="*", metavar="DATA", help="labelled texts or vectors; several files are pooled")
    parser.add_argument("--out", required=True, metavar="FILE", help="the saved classifier")
    parser.add_argument("--overwrite", action="store_true", help="replace it by a new one")
    parser.add_argument("--add", action="store_true", help="add DATA and the descriptions to it")
    parser.add_argument("--remove", nargs="+", action="extend", metavar="LABEL", help="take these classes out of it")
    parser.add_argument("--finetune", action="store_true", help="tune the encoder to the examples; it takes minutes")
    parser.add_argument("--descriptions", metavar="FILE", help="a table or JSON object with a text for each label")
    text = "reject the queries that look least like any class, at the cost of this share of the others"
    parser.add_argument("--false-rejects", type=float, metavar="SHARE", help=text)
    text = "labelled rows to calibrate on, in place of held-out examples; repeatable"
    parser.add_argument("--val", action="append", metavar="FILE", help=text)
    parser.add_argument("--json", action="store_true", help="print the summary as one JSON object")
    add_source(parser)
    add_files(parser, "val")
    add_running(parser)


def run(args: argparse.Namespace) -> None:
    from fastproto.cli.files import claiming, in_chosen_classes, other_options, read_data
    from fastproto.data import read_descriptions
    from fastproto.data.reading import read_with

    is_update = _is_update(args)
    with claiming(args, args.out, overwrite=is_update):
        examples, val = in_chosen_classes(args, read_data(args), read_with(other_options(args), *args.val or []))
        descriptions = read_descriptions(args.descriptions) if args.descriptions else None
        classifier = (_updated if is_update else _new)(args, examples, descriptions)
        classifier.calibrate(val or None, _labels(val), args.false_rejects)
        summary = classifier.summary()
        classifier.save(args.out, overwrite=True)
    print(json.dumps(dataclasses.asdict(summary)) if args.json else summary)
    logging.getLogger("fastproto").info(f"wrote the classifier to {args.out}")


def _is_update(args: argparse.Namespace) -> bool:
    has_additions = bool(args.data or args.descriptions)
    if has_additions and not args.add and not args.remove:
        if os.path.isfile(args.out) and not args.overwrite:
            raise FileExistsError(f"{args.out} exists; --add adds to it, and --overwrite replaces it")
        return False
    if has_additions != args.add:
        raise ValueError("--add needs DATA or --descriptions, and with --remove those need --add")
    if not (args.add or args.remove or args.val or args.false_rejects is not None):
        raise ValueError("give DATA or --descriptions for a new classifier, or say what to change in a saved one")
    refuse_flags(args, ["overwrite", "finetune", "checkpoint", "shortlist"], "is for a new classifier, not a saved one")
    if not os.path.exists(args.out):
        raise FileNotFoundError(f"there is no classifier {args.out} to change; make it first, without --add")
    return True


def _labels(examples: list[Any]) -> list[Any]:
    return [example.label for example in examples]


def _new(args: argparse.Namespace, examples: list[Any], descriptions: Any) -> "FewShotClassifier":
    from fastproto.classifier.estimator import FewShotClassifier

    # The rate is set after fitting, when the rows of --val can count.
    keywords = keywords_for(FewShotClassifier, args)
    keywords.update(descriptions=descriptions, false_rejects=None)
    return FewShotClassifier(**keywords).fit(examples, _labels(examples))


def _updated(args: argparse.Namespace, examples: list[Any], descriptions: Any) -> "FewShotClassifier":
    """Classes are removed first, so that one command can replace a class's examples."""
    from fastproto.cli.files import load_classifier

    classifier = load_classifier(args.out, args)
    if args.remove:
        classifier.remove(args.remove)
    new = classifier.not_yet_held(examples)
    if len(new) < len(examples):
        logging.getLogger("fastproto").info(f"{len(examples) - len(new)} of these examples are there already")
    if new or descriptions:
        classifier.partial_fit(new, _labels(new), descriptions=descriptions)
    return classifier
