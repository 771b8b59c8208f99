"""Makes the library's messages name flags instead of arguments."""

import argparse
from typing import Any

from fastproto.arguments import Spelling, in_python

_OTHER_NAMES = {"select_classes": "exclude_classes"}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def spelling_for(args: argparse.Namespace) -> Spelling:
    """An argument that the command has no flag for keeps its name."""

    def spell(name: str, value: Any) -> str:
        option = _OTHER_NAMES.get(name, name.replace("header", "no_header"))
        if option not in vars(args):
            return in_python(name, value)
        return flag_of(option) if value is None or isinstance(value, bool) else f"{flag_of(option)} {value}"

    return spell
