"""The names of heads and models, and how one is built from its class."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn

from fastproto.arguments import argument
from fastproto.models.encoders.base import Encoder
from fastproto.models.encoders.cnn import CNNEncoder
from fastproto.models.model import Model
from fastproto.settings import names as built_in_names

# What a model is built from: a subclass of `Model`, the class of a head, a function that returns a head, or a head.
Blueprint = Any
Registered = TypeVar("Registered", bound=Callable[..., nn.Module])


def _built_in(paths: Mapping[str, str]) -> dict[str, Any]:
    return {name: pkgutil.resolve_name(f"fastproto.models.{path}") for name, path in paths.items()}


MODELS: dict[str, type[Model]] = _built_in(built_in_names.MODELS)
HEADS: dict[str, Callable[..., nn.Module]] = _built_in(built_in_names.HEADS)

CNN_SETTINGS = tuple(inspect.signature(CNNEncoder).parameters)


def register(name: str) -> Callable[[Registered], Registered]:
    """A decorator that names a head or a subclass of `Model`.

    The name then works wherever a model's name does, and a checkpoint of it loads by itself once the decorator has run.
    """

    def add(blueprint: Registered) -> Registered:
        earlier = MODELS.get(name) or HEADS.get(name)
        if earlier is not None and _full_name(earlier) != _full_name(blueprint):  # a notebook may define it again
            raise ValueError(f"the name {name!r} is taken, by {_full_name(earlier)}")
        if is_model_class(blueprint):
            blueprint.name = name  # type: ignore[attr-defined]
            MODELS[name] = blueprint  # type: ignore[assignment]
        else:
            HEADS[name] = blueprint
        return blueprint

    return add


def _full_name(blueprint: Blueprint) -> str:
    return f"{blueprint.__module__}.{getattr(blueprint, '__qualname__', blueprint)}"


def model_names() -> list[str]:
    return list(dict.fromkeys([*HEADS, *MODELS]))


def check_model_argument(model: Any) -> None:
    """Raises unless it is a registered name, a model, or a blueprint."""
    if isinstance(model, str):
        if model not in model_names():
            raise ValueError(f"{argument('model')} must be one of {', '.join(model_names())}; got {model!r}")
    elif not callable(model):
        raise TypeError(f"model must be a name, a Model, a head, or the class of either; got {model!r}")


def is_model_class(blueprint: Blueprint) -> bool:
    return isinstance(blueprint, type) and issubclass(blueprint, Model)


def parameters_of(blueprint: Blueprint) -> list[str]:
    """The names of a blueprint's arguments. A constructor with `**keywords` is taken to pass them to its parent."""
    if isinstance(blueprint, nn.Module):
        return []
    if isinstance(blueprint, type):
        owners = [owner for owner in blueprint.__mro__ if "__init__" in vars(owner)]
        functions = [vars(owner)["__init__"] for owner in owners if owner not in (Model, nn.Module, object)]
    else:
        functions = [blueprint]
    names: list[str] = []
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        names += [x.name for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD) and x.name != "self"]
        if not any(x.kind == x.VAR_KEYWORD for x in parameters):
            break
    return list(dict.fromkeys(names))


def brings_own_encoder(blueprint: Blueprint) -> bool:
    """Whether it is a model whose constructor takes no argument at all."""
    return is_model_class(blueprint) and not inspect.signature(blueprint).parameters


def new_head(blueprint: Blueprint, encoder: Encoder, settings: Mapping[str, Any]) -> nn.Module:
    """A head that has an argument `dim` gets the size of the encoder's vectors."""
    if isinstance(blueprint, nn.Module):
        return blueprint
    size = {"dim": encoder.dim} if "dim" in parameters_of(blueprint) else {}
    arguments = {**settings, **size}
    if not isinstance(blueprint, type):
        try:
            inspect.signature(blueprint).bind(**arguments)
        except TypeError as error:
            raise TypeError(
                f"{argument('model')} is a function, so it must make a head from its settings, and it cannot: {error}; "
                "to score with it, make it the forward of an nn.Module"
            ) from None
    return blueprint(**arguments)


def construct(blueprint: Blueprint, encoder: Encoder | None, settings: Mapping[str, Any]) -> Model:
    """A new model. Without an encoder, `settings` also hold those of a new CNN."""
    parameters = parameters_of(blueprint)
    own = {name: value for name, value in settings.items() if encoder is not None or name not in CNN_SETTINGS}
    sizes = {name: value for name, value in settings.items() if name not in own}
    if brings_own_encoder(blueprint):
        model = blueprint()
    elif not is_model_class(blueprint):
        encoder = CNNEncoder(**sizes) if encoder is None else encoder
        model = Model(encoder, new_head(blueprint, encoder, own), **own)
    elif encoder is not None:
        model = blueprint(encoder, **own)
    elif parameters[:1] == ["encoder"]:
        model = blueprint(CNNEncoder(**sizes), **own)
    else:  # it builds the CNN itself, as the published models do
        model = blueprint(sizes.pop("vocabulary_size"), **sizes, **own)
    model.built_with = dict(settings)
    return model
