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
    from fastproto.classifier.inputs import ReadExamples
    from fastproto.data.formats.options import ColumnNames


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
    text = "store the examples' texts, so that answers quote them; by default they give the example's row"
    parser.add_argument("--keep-texts", action="store_true", help=text)
    parser.add_argument("--json", action="store_true", help="print the summary as one JSON object")
    add_source(parser)
    add_files(parser, "val")
    add_running(parser)


def run(args: argparse.Namespace) -> None:
    from fastproto.cli.files import claiming

    is_update = _is_update(args)
    with claiming(args, args.out, overwrite=is_update):
        classifier = _updated(args) if is_update else _new(args)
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


def _read(args: argparse.Namespace, remembered: "ColumnNames") -> tuple["ReadExamples", "ReadExamples", Any]:
    """The examples, the rows of --val, and the descriptions."""
    from fastproto.cli.files import in_chosen_classes, other_options, read_data, read_files
    from fastproto.data import read_descriptions

    examples = read_data(args, remembered)
    val = read_files(other_options(args), args.val, examples.columns if examples else remembered)
    examples, val = in_chosen_classes(args, examples, val)
    return examples, val, read_descriptions(args.descriptions) if args.descriptions else None


def _new(args: argparse.Namespace) -> "FewShotClassifier":
    from fastproto.classifier.estimator import FewShotClassifier
    from fastproto.data.formats.options import NO_COLUMNS

    examples, val, descriptions = _read(args, NO_COLUMNS)

    def fitted(**changes: Any) -> FewShotClassifier:
        keywords = keywords_for(FewShotClassifier, args) | {"descriptions": descriptions} | changes
        return FewShotClassifier(**keywords).fit(examples, _labels(examples))

    if not val:
        return fitted()
    if args.finetune:  # what --val would be refused for is found before the minutes of training
        fitted(false_rejects=None, finetune=False).calibrate(val, _labels(val), args.false_rejects)
    return fitted(false_rejects=None).calibrate(val, _labels(val), args.false_rejects)


def _updated(args: argparse.Namespace) -> "FewShotClassifier":
    """Classes are removed first, so that one command can replace a class's examples."""
    from fastproto.cli.files import in_case_of, load_classifier

    classifier = load_classifier(args.out, args)
    classifier.keep_texts |= args.keep_texts
    examples, val, descriptions = _read(args, classifier.snapshot().contents.columns)
    if args.remove:
        classifier.remove(args.remove)
    examples = in_case_of(classifier.classes_.tolist(), examples, args)
    if examples or descriptions:
        labels = _labels(examples)
        classifier.partial_fit(examples, labels, classes=labels, descriptions=descriptions)
    val = in_case_of(classifier.classes_.tolist(), val, args)
    return classifier.calibrate(val or None, _labels(val), args.false_rejects)
