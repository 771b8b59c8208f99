"""Whether a model's answer to a query depends on the other queries."""

from torch import nn

from fastproto.models.heads.base import declared_transductive
from fastproto.models.model import Model

_SCORING_METHODS = ("forward", "prepare", "prepare_encoded", "prepare_groups", "as_query")


def is_transductive(model: nn.Module) -> bool | None:
    """As `Head.transductive`, for a head or a whole model.

    A model that declares nothing is like its head, unless it scores with methods of its own.
    """
    if not isinstance(model, Model):
        return declared_transductive(model)
    head = getattr(model, "head", None)
    of_head = None if head is None else declared_transductive(head)
    if of_head:
        return True
    declared = declared_transductive(model, _SCORING_METHODS)
    leaves_it_to_head = all(getattr(type(model), name) is getattr(Model, name) for name in _SCORING_METHODS)
    return of_head if declared is None and leaves_it_to_head else declared


def has_independent_queries(model: nn.Module) -> bool:
    """Whether it may be given an episode's queries in parts, and in any order."""
    return is_transductive(model) is False


def refuse_transductive(model: nn.Module) -> None:
    """For what answers queries as they come, and not in episodes."""
    if is_transductive(model):
        name = getattr(model, "name", type(model).__name__)
        raise ValueError(
            f"the model {name} is transductive, so its answer to a query would depend on the other queries in the "
            "batch; evaluate it on episodes, or choose a head such as proto"
        )
