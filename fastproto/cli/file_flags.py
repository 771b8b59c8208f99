"""The flags that say how data files are read.

A command reads its main files, and perhaps one other kind: the support, or the validation data. That kind has a twin
of each flag, such as `--support-split`.
"""

import argparse
from typing import Any

from fastproto.cli.spelling import flag_of
from fastproto.settings.names import FORMATS


class _Repeatable(argparse.Action):
    """Gathers the values in a list, and notes the flag as given, as the flags with one value do."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        vars(namespace).setdefault("given_flags", set()).add(self.dest)
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or []), values])


_COLUMN: dict[str, Any] = {
    "metavar": "NAME",
    "help": "a name, or a number from 1; by default found by its name or content",
}
FLAGS: dict[str, dict[str, Any]] = {
    "text_column": _COLUMN | {"action": _Repeatable, "help": f"{_COLUMN['help']}; repeat it to join several"},
    "label_column": _COLUMN,
    "vector_column": _COLUMN,
    "no_header": {"action": "store_true", "default": None, "help": "a table's first row is data"},
    "split": {"metavar": "NAME", "help": "the part of a file that has several, such as test or val,test"},
    "format": {
        "metavar": "NAME",
        "help": f"{', '.join(FORMATS)}, or an extension; by default told by the extension and content",
    },
    "separator": {"metavar": "CHARACTER", "help": "between a table's cells, such as ';' or tab"},
    "skip_rows": {"metavar": "N", "type": int, "help": "lines at the top to pass over"},
    "encoding": {"metavar": "NAME", "help": "such as utf-8 or cp1252; by default detected"},
    "quoting": {"choices": ["csv", "none"], "help": "whether quotes enclose cells, where that is in doubt"},
    "label_case": {"choices": ["keep", "ignore"], "help": "whether labels that differ only in case stay apart"},
    "ignore_entities": {"action": "store_true", "default": None, "help": "pass over a table's columns of entities"},
}
FOR_EVERY_FILE = ("text_column", "label_column", "vector_column", "no_header")  # unless the twin is given


def add_files(parser: argparse.ArgumentParser, other: str | None, with_classes: bool = False) -> None:
    """`other` names the flag of the command's other kind of file. A command that has one can always choose classes."""
    parser.set_defaults(other_files=other)
    if with_classes or other is not None:
        _add_classes(parser)
    if other is None:
        group = parser.add_argument_group("reading files")
        for name, settings in FLAGS.items():
            group.add_argument(flag_of(name), **settings)
        return
    group = parser.add_argument_group(
        "reading files",
        f"Each flag has a twin for the files of --{other}. The flags for columns and --no-header apply to those "
        "files too, unless the twin is given.",
    )
    for name, settings in FLAGS.items():
        group.add_argument(flag_of(name), **settings)
        twin: dict[str, Any] = {**settings, "help": f"the same, for --{other}"}
        group.add_argument(flag_of(f"{other}_{name}"), **twin)


def _add_classes(parser: argparse.ArgumentParser) -> None:
    for flag, verb in [("--classes", "use only"), ("--exclude-classes", "leave out")]:
        text = f"{verb} these classes: labels separated by spaces or commas, a data file, or a file with a label a line"
        parser.add_argument(flag, nargs="+", action="extend", metavar="LABEL_OR_FILE", help=text)
