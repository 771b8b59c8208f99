"""Reads the files that a command's flags name."""

import argparse
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from fastproto.classifier.estimator import FewShotClassifier
from fastproto.classifier.inputs import ReadExamples
from fastproto.classifier.labels import refuse_case_twins
from fastproto.cli.file_flags import FLAGS, FOR_EVERY_FILE
from fastproto.cli.models import model_of
from fastproto.cli.options import refuse_flags
from fastproto.cli.spelling import flag_of
from fastproto.data.classes import chosen_labels
from fastproto.data.examples import EmbeddedRows, Examples, numbered_labels, selected
from fastproto.data.formats.options import NO_COLUMNS, ColumnNames, ReadOptions
from fastproto.data.labels import case_twins, relabelled, spelled_alike, spelled_as
from fastproto.data.outputs import check_apart, claiming_file
from fastproto.data.reading import read_with


def main_options(args: argparse.Namespace) -> ReadOptions:
    _refuse_twins_without_file(args)
    return _options({name: getattr(args, name) for name in FLAGS}, _shared(args), args, prefix="")


def other_options(args: argparse.Namespace) -> ReadOptions:
    prefix = f"{args.other_files}_"
    shared = _shared(args)
    values = {name: getattr(args, name if name in shared else prefix + name) for name in FLAGS}
    if args.command == "predict":  # queries have no labels, so that flag can only be meant for the support
        shared = [name for name in shared if name != "label_column"]
    return _options(values, shared, args, prefix)


def _shared(args: argparse.Namespace) -> list[str]:
    """The flags that were given for both kinds of file."""
    if args.other_files is None or not getattr(args, args.other_files):
        return []
    given = [name for name in FOR_EVERY_FILE if getattr(args, name) is not None]
    return [name for name in given if getattr(args, f"{args.other_files}_{name}") is None]


def _options(values: dict[str, Any], shared: list[str], args: argparse.Namespace, prefix: str) -> ReadOptions:
    given = {name: value for name, value in values.items() if value is not None}
    header = not given.pop("no_header", False)
    options = [name.removeprefix("no_") for name in shared]
    twins = {option: f"{args.other_files}_{option}" for option in options}
    return ReadOptions(**given, header=header, prefix=prefix, shared=twins)


def _refuse_twins_without_file(args: argparse.Namespace) -> None:
    for name in FLAGS if args.other_files else []:
        twin = f"{args.other_files}_{name}"
        if getattr(args, twin) is not None and not getattr(args, args.other_files) and name != "split":
            raise ValueError(f"{flag_of(twin)} needs {flag_of(args.other_files)}")


class _ReadArrays(EmbeddedRows):
    """Vectors that stay in their arrays. Those have no columns."""

    columns = NO_COLUMNS


def read_files(
    options: ReadOptions, paths: list[str] | None, remembered: ColumnNames = NO_COLUMNS, keeps_arrays: bool = False
) -> Any:
    """The `remembered` columns are read where a table has them, unless a flag names others."""
    told: list[ColumnNames] = []
    examples = read_with(replace(options, remembered=remembered, on_columns=told.append), *paths or [])
    if keeps_arrays and isinstance(examples, EmbeddedRows):
        return _ReadArrays(**vars(examples))
    return ReadExamples(examples, *told[:1])


def read_data(args: argparse.Namespace, remembered: ColumnNames = NO_COLUMNS) -> ReadExamples:
    return _read_for_command(args, main_options(args), args.data, remembered)


def read_support(args: argparse.Namespace) -> ReadExamples:
    return _read_for_command(args, other_options(args), args.support, NO_COLUMNS)


def _read_for_command(
    args: argparse.Namespace, options: ReadOptions, paths: list[str] | None, remembered: ColumnNames
) -> Any:
    """A command that draws episodes needs no object for each row of an array."""
    return read_files(options, paths, remembered, keeps_arrays="way" in args)


def _replaced(read: Any, examples: Examples, places: Any = None) -> Any:
    """`ReadExamples.replaced`, for arrays too."""
    return read.replaced(examples, places) if isinstance(read, ReadExamples) else _ReadArrays(**vars(examples))


def in_chosen_classes(args: argparse.Namespace, *sets: ReadExamples) -> list[ReadExamples]:
    """Each set of examples, cut down by `--classes` and `--exclude-classes`."""
    alike = [_replaced(read, examples) for read, examples in zip(sets, spelled_alike(*sets), strict=True)]
    alike[1:] = [in_case_of(set(numbered_labels(alike[0]).names), read, args) for read in alike[1:]]
    labels = [numbered_labels(read) for read in alike]
    known = {name for of_one_set in labels for name in of_one_set.names}
    if not known:
        return alike
    wanted = chosen_labels(known, args.classes, args.exclude_classes)
    chosen = []
    for read, of_read in zip(alike, labels, strict=True):
        places = of_read.rows_among(wanted)
        chosen.append(_replaced(read, selected(read, places), places))
    return chosen


def in_case_of(known: Collection[Any], examples: ReadExamples, args: argparse.Namespace) -> ReadExamples:
    """Applies `--label-case` to the labels that differ from `known` ones only in case."""
    labels = numbered_labels(examples).names
    spelled = dict(zip(labels, spelled_as(known, labels), strict=True))
    label_case = args.label_case or getattr(args, f"{args.other_files}_label_case", None)
    if label_case is None:
        advice = "pass --label-case ignore if they are one class, or --label-case keep if they are two"
        refuse_case_twins(spelled.values(), known, advice)
    if label_case == "ignore":
        twins = case_twins(known, spelled.values())
        spelled = {label: twins.get(spelling, spelling) for label, spelling in spelled.items()}
    return _replaced(examples, relabelled(examples, spelled))


def load_classifier(path: str, args: argparse.Namespace) -> FewShotClassifier:
    """--encoder says where its encoder has moved, and --model names the class of a user's own model."""
    refuse_flags(args, ["checkpoint", "shortlist"], "does not apply to a saved classifier, which has its own")
    if args.model is not None and ":" not in args.model:
        raise ValueError("--model does not apply to a saved classifier, which has its own head")
    if not os.path.isfile(path):
        raise FileNotFoundError(f"there is no file {path}; `fastproto fit` saves a classifier")
    classifier = FewShotClassifier.load(path, args.encoder, args.device, args.precision, model_of(args.model))
    classifier.cache_queries = getattr(args, "cache_queries", False)
    classifier.progress = not args.quiet
    return classifier


@contextmanager
def claiming(args: argparse.Namespace, *outputs: str | None, overwrite: bool = False) -> Iterator[None]:
    """Holds the outputs that were asked for, none of which may be an input."""
    paths = [path for path in outputs if path is not None]
    check_apart(paths, input_paths(args))
    with ExitStack() as claims:
        for path in paths:
            claims.enter_context(claiming_file(path, args.overwrite or overwrite))
        yield


def input_paths(args: argparse.Namespace) -> list[str]:
    """Everything that the command may read, so that no output takes its place."""
    paths: list[str] = []
    names = ["data", "support", "val", "classes", "exclude_classes", "descriptions", "unlabelled", "forget"]
    for name in [*names, "classifier", "checkpoint", "encoder", "vectors"]:
        value = getattr(args, name, None) or []
        paths += [value] if isinstance(value, str) else value
    return paths
