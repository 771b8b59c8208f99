"""The flag `--model`: one of fastproto's names, or a user's class."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Collection
from typing import Any

from fastproto.settings import names

OWN_CLASS = "package.module:Name"


def model_names() -> list[str]:
    """A program that calls `main` may have registered further ones."""
    registry = sys.modules.get("fastproto.models.registry")
    return registry.model_names() if registry else list(names.HEADS | names.MODELS)


def add_model(
    parser: argparse.ArgumentParser, text: str, default: str | None = None, unlisted: Collection[str] = ()
) -> None:
    """The help leaves out the names in `unlisted`. The command says why it refuses them."""
    listed = [name for name in model_names() if name not in unlisted]
    text = f"{', '.join(listed)}, or " * bool(listed) + f"{OWN_CLASS} for a head or a model of your own; {text}"
    parser.add_argument("--model", type=_checked, default=default, metavar="NAME", help=text)


def _checked(text: str) -> str:
    if text not in model_names() and ":" not in text:
        raise argparse.ArgumentTypeError(
            f"invalid choice: {text!r} (choose from {', '.join(model_names())}, {OWN_CLASS})"
        )
    return text


def model_of(text: str | None) -> Any:
    """Imports a user's class. As with `python -m`, the module may be in the current folder."""
    if text is None or ":" not in text:
        return text
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        found = pkgutil.resolve_name(text)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"--model {text} cannot be imported as {OWN_CLASS}: {error}") from None
    if not callable(found):
        raise ValueError(f"--model {text} must be the class of a head or of a model, and is a {type(found).__name__}")
    return found
