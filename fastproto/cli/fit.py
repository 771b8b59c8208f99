"""Make a classifier from labelled examples and save it, or change a saved one."""

import argparse
import dataclasses
import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from fastproto.cli.file_flags import FLAGS, add_files
from fastproto.cli.options import add_running, add_source, keywords_for, refuse_flags
from fastproto.cli.spelling import flag_of

if TYPE_CHECKING:
    from fastproto.classifier.estimator import FewShotClassifier
    from fastproto.classifier.inputs import ReadExamples
    from fastproto.data.formats.options import ColumnNames

_UNLABELLED_FLAGS = [name for name in FLAGS if not name.startswith("label")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "labelled texts, vectors or images; several files are pooled"
    parser.add_argument("data", nargs="*", metavar="DATA", help=text)
    parser.add_argument("--out", required=True, metavar="FILE", help="the saved classifier")
    parser.add_argument("--overwrite", action="store_true", help="replace it by a new one")
    parser.add_argument(
        "--add", action="store_true", help="add DATA, descriptions and unlabelled rows to it, or correct labels"
    )
    parser.add_argument("--remove", nargs="+", action="extend", metavar="LABEL", help="take these classes out of it")
    text = "erase these rows from it, whatever their labels; repeatable"
    parser.add_argument("--forget", action="append", metavar="FILE", help=text)
    text = "texts, vectors or images without labels, to learn from too; repeatable"
    parser.add_argument("--unlabelled", action="append", metavar="FILE", help=text)
    parser.add_argument("--finetune", action="store_true", help="tune the encoder to the examples; it takes minutes")
    parser.add_argument("--descriptions", metavar="FILE", help="a table or JSON object with a text for each label")
    text = "reject the queries that look least like any class, at the cost of this share of those that have one"
    parser.add_argument("--false-rejects", type=float, metavar="SHARE", help=text)
    text = "reject the queries that it is least sure of, so that this share of the other answers is right"
    parser.add_argument("--target-accuracy", type=float, metavar="SHARE", help=text)
    text = "labelled rows to calibrate on, in place of held-out examples; repeatable"
    parser.add_argument("--val", action="append", metavar="FILE", help=text)
    text = "store the examples' texts, so that answers quote them; by default they give the example's row"
    parser.add_argument("--keep-texts", action="store_true", help=text)
    parser.add_argument("--bundle", action="store_true", help="store the whole encoder, so that it loads offline")
    parser.add_argument("--json", action="store_true", help="print the summary as one JSON object")
    add_source(parser)
    add_files(parser, "val")
    twins = parser.add_argument_group("reading unlabelled files", "These are twins like those for --val.")
    for name in _UNLABELLED_FLAGS:
        keywords: dict[str, Any] = FLAGS[name] | {"help": "the same, for --unlabelled"}
        twins.add_argument(flag_of(f"unlabelled_{name}"), **keywords)
    parser.set_defaults(**{f"unlabelled_{name}": None for name in FLAGS})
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
    has_additions = bool(args.data or args.descriptions or args.unlabelled)
    if (args.data or args.descriptions) and not (args.add or args.remove or args.forget):
        if os.path.isfile(args.out) and not args.overwrite:
            raise FileExistsError(f"{args.out} exists; --add adds to it, and --overwrite replaces it")
        return False
    if args.add and not has_additions:
        raise ValueError("--add needs DATA, --descriptions or --unlabelled")
    if has_additions and not args.add:
        raise ValueError("pass --add to add DATA, --descriptions or --unlabelled to a saved classifier")
    has_aims = args.false_rejects is not None or args.target_accuracy is not None
    if not (args.add or args.remove or args.forget or args.val or args.bundle or has_aims):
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


def _read_unlabelled(args: argparse.Namespace, remembered: "ColumnNames") -> list[Any] | None:
    from fastproto.cli.files import main_options, other_options, read_files

    args = argparse.Namespace(**vars(args) | {"other_files": "unlabelled"})
    main_options(args)  # refuses twins that have no file
    return _filled(read_files(dataclasses.replace(other_options(args), labelled=False), args.unlabelled, remembered))


def _filled(rows: Iterable[Any]) -> list[Any] | None:
    return [row for row in rows if row is not None] or None


def _new(args: argparse.Namespace) -> "FewShotClassifier":
    from fastproto.classifier.estimator import FewShotClassifier
    from fastproto.classifier.rejection import Aims, check_enough_for
    from fastproto.data.formats.options import NO_COLUMNS

    examples, val, descriptions = _read(args, NO_COLUMNS)
    unlabelled = _read_unlabelled(args, examples.columns)

    def fitted(**changes: Any) -> FewShotClassifier:
        keywords = keywords_for(FewShotClassifier, args) | {"descriptions": descriptions} | changes
        return FewShotClassifier(**keywords).fit(examples, _labels(examples), unlabelled)

    if not val:
        return fitted()
    without_aims = {"false_rejects": None, "target_accuracy": None}
    if args.finetune:  # what --val would be refused for is found before the minutes of training
        frozen = fitted(**without_aims, finetune=False).calibrate(val, _labels(val), args.false_rejects)
        check_enough_for(Aims(args.false_rejects, args.target_accuracy).checked(), frozen.summary().held_out)
    return fitted(**without_aims).calibrate(val, _labels(val), args.false_rejects, args.target_accuracy)


def _updated(args: argparse.Namespace) -> "FewShotClassifier":
    """Classes are removed first, so that one command can replace a class's examples. Rows are forgotten last."""
    from fastproto.cli.files import in_case_of, load_classifier, main_options, read_files

    classifier = load_classifier(args.out, args)
    classifier.keep_texts |= args.keep_texts
    classifier.bundle |= args.bundle
    columns = classifier.snapshot().contents.columns
    examples, val, descriptions = _read(args, columns)
    unlabelled = _read_unlabelled(args, columns)
    to_forget = read_files(dataclasses.replace(main_options(args), labelled=False), args.forget, columns)
    aims = (args.false_rejects, classifier.false_rejects), (args.target_accuracy, classifier.target_accuracy)
    has_new_aims = any(given not in (None, old) for given, old in aims)
    with _without_aims(classifier) if val or has_new_aims else nullcontext():
        if args.remove:
            classifier.remove(args.remove)
        examples = in_case_of(classifier.classes_.tolist(), examples, args)
        if examples or descriptions or unlabelled:
            labels = _labels(examples)
            classifier.partial_fit(examples, labels, classes=labels, descriptions=descriptions, unlabelled=unlabelled)
    if _filled(to_forget):
        with _without_aims(classifier):
            classifier.forget(to_forget)
    val = in_case_of(classifier.classes_.tolist(), val, args)
    try:
        return classifier.calibrate(val or None, _labels(val), args.false_rejects, args.target_accuracy)
    except ValueError as error:
        if val or not to_forget:
            raise
        raise ValueError(
            f"nothing was forgotten, since the thresholds must be found again, and {error}. Pass --val too, or turn "
            "rejecting off with --false-rejects 0 --target-accuracy 0"
        ) from None


@contextmanager
def _without_aims(classifier: "FewShotClassifier") -> Iterator[None]:
    """The aims are checked afterwards, when --val or new ones may have come."""
    aims = classifier.false_rejects, classifier.target_accuracy
    classifier.false_rejects = classifier.target_accuracy = None
    yield
    classifier.false_rejects, classifier.target_accuracy = aims
