"""What a model is made of, so that weights are never loaded into a different one.

A structure maps each module's path to its class and its plain arguments, as in
`{"head": {"class": "fastproto.SubspaceHead", "ridge": 0.3}}`. The names are only ever compared.
"""

import functools
import inspect
from numbers import Integral, Real
from typing import Any

from torch import nn

from fastproto.models.encoders.base import Encoder

Structure = dict[str, dict[str, Any]]


def is_fastprotos(owner: Any) -> bool:
    """Whether this package defines a class or a function."""
    return getattr(owner, "__module__", "").startswith("fastproto.")


def class_name(cls: Any) -> str:
    """Without its module, which changes when a script is imported or a file is moved."""
    return f"fastproto.{cls.__name__}" if is_fastprotos(cls) else cls.__name__


def without_name(settings: dict[str, Any]) -> dict[str, Any]:
    """A pretrained encoder may have moved, so it is known by its fingerprint and not by where or how it was found."""
    return {key: value for key, value in settings.items() if key not in ("name", "revision", "whole_pipeline")}


def structure_of(module: nn.Module, path: str = "") -> Structure:
    structure: Structure = {path: {"class": class_name(type(module))}}
    if isinstance(module, Encoder) and is_fastprotos(type(module)) and module.settings:
        structure[path] |= without_name(module.settings)
        return structure
    structure[path] |= _plain_arguments(module)
    for name, child in module.named_children():
        structure |= structure_of(child, f"{path}.{name}" if path else name)
    return structure


def _plain_arguments(module: nn.Module) -> dict[str, Any]:
    """The numbers and strings that a module keeps under the name of an argument of its constructor."""
    if isinstance(module, nn.Dropout):  # its rate changes no prediction
        return {}
    found: dict[str, Any] = {}
    for name in _argument_names(type(module)):  # type: ignore[arg-type]
        value = vars(module).get(name, module)
        if value is None or isinstance(value, bool | str):
            found[name] = value
        elif isinstance(value, Real):
            found[name] = int(value) if isinstance(value, Integral) else float(value)
    return found


@functools.cache
def _argument_names(cls: type) -> list[str]:
    constructors = [vars(owner)["__init__"] for owner in cls.__mro__[:-1] if "__init__" in vars(owner)]
    names = {name for constructor in constructors for name in inspect.signature(constructor).parameters}
    return sorted(names - {"device", "sparse", "inplace"})  # these change how it runs, and not what it computes


def first_difference(stored: Structure, actual: Structure) -> str | None:
    """In words. An argument that only one side records is passed over, since a library may have added it."""
    for path in dict.fromkeys([*stored, *actual]):
        place = f"its {path}" if path else "it"
        if path not in actual:
            return f"it has a {stored[path]['class']} as {path}"
        if path not in stored:
            return f"it has no {path}"
        if stored[path]["class"] != actual[path]["class"]:
            return f"{place} is a {stored[path]['class']}, not a {actual[path]['class']}"
        for name, value in stored[path].items():
            if actual[path].get(name, value) != value and value == value:  # NaN equals nothing
                return f"{place} has {name}={value!r}, not {actual[path][name]!r}"
    return None
