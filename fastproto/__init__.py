"""Fused PyTorch ops for attention-based prototypical networks.

Q queries, N classes, K shots, T tokens, D features. `...` is any number of leading dimensions, which broadcast.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from fastproto.settings.names import OPS

__version__ = "0.3.0"


def _is_starting_own_program() -> bool:
    """The program `fastproto` must answer a call for help before it imports PyTorch, which takes seconds."""
    program = getattr(sys, "argv", [""])[:1]
    if program == ["-m"]:  # what it is while Python looks for the module
        return sys.orig_argv[-len(sys.argv)] in ("fastproto", "-mfastproto")
    return any(os.path.basename(path) in ("fastproto", "fastproto.exe") for path in program)


if TYPE_CHECKING or not _is_starting_own_program():
    from fastproto.api import *  # noqa: F403
    from fastproto.api import __all__ as __all__


def __getattr__(name: str) -> Any:
    """Lets `fastproto.models` and the like be used after a bare `import fastproto`, without slowing that import."""
    if name in ("compat", "data", "episodes", "models", "reference"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "FewShotClassifier":
        return importlib.import_module(f"{__name__}.classifier.estimator").FewShotClassifier
    if name in (
        *OPS,
        "__all__",
        "backend_for",
        "group_by_class",
        "use_backend",
    ):  # the program imports these on first use
        return getattr(importlib.import_module(f"{__name__}.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
