"""What every head offers."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastproto.models.heads.forward_only import ForwardClasses
from fastproto.models.heads.prepared import PreparedClasses, check_features
from fastproto.ops.core.op import check_call
from fastproto.ops.core.signature import Input, Signature, mask

SUPPORT = Signature("head", (Input("support", "N K D"), mask("support_mask", "N K")), ())
_SCORING_METHODS = ("forward", "prepare")


class ClassGroup(NamedTuple):
    """Some classes of a support set, padded to one number of shots."""

    support: Any  # (N, K, ...): vectors for a head, and encodings for a model
    mask: Tensor | None  # (N, K)


def _declaration_holds(cls: type, methods: Sequence[str]) -> bool:
    """Whether the class's `transductive` is True, or was declared after the last change to one of the methods."""
    nearest = next((owner for owner in cls.__mro__ if vars(owner).keys() & {"transductive", *methods}), object)
    return "transductive" in vars(nearest) or getattr(cls, "transductive", None) is True


class Head(nn.Module):
    """Classifies query vectors by support vectors. A subclass needs `forward` or `prepare`; each gives the other.

    Any other `nn.Module` with such a `forward` works as a head too. That `forward` always sees all of an episode's
    classes, and a class with no shot gets −inf whatever it says.
    """

    dim: int | None = None  # D, for a head whose weights fix it
    # Whether a query's logits depend on the other queries. Only with False may an episode's queries be split. With
    # True the classifier refuses the head. A subclass with its own `forward` or `prepare` does not inherit False.
    transductive: bool | None = None
    # Whether it takes feature maps, a support (..., N, K, T, D) and queries (..., Q, T, D), in place of their means.
    takes_maps = False
    # Whether `forward` takes many episodes in one call. Otherwise it is called for each, with no leading dimensions.
    takes_leading_dimensions = False
    # Whether `prepare_groups` may be given a support set in parts, which spares padding when classes differ in size.
    takes_groups = False
    # Whether such parts must be prepared in one call, because they share some statistic.
    prepares_groups_together = False
    # Whether the logits of unit vectors span only a unit or two, so that a softmax of them is nearly flat.
    has_unscaled_logits = False
    # Whether turning all vectors by one rotation leaves the logits as they are. A subclass must say so itself.
    ignores_rotation = False
    # Whether the class has a `prepare` that its `forward` does not add to. Set for each subclass.
    has_own_prepare = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.ignores_rotation = vars(cls).get("ignores_rotation", False)
        if not _declaration_holds(cls, _SCORING_METHODS):
            cls.transductive = None
        nearest = next(owner for owner in cls.__mro__ if vars(owner).keys() & {"forward", "prepare"})
        cls.has_own_prepare = nearest is not Head and "prepare" in vars(nearest)

    def forward(self, support: Tensor, query: Tensor, support_mask: Tensor | None = None, **options: Any) -> Tensor:
        """(..., N, K, D), (..., Q, D), (..., N, K) → the logits (..., Q, N)."""
        return self.prepare(support, support_mask, **options)(query)

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        """Does all that depends on the support set alone. By default it keeps the set, and calls `forward` later."""
        if type(self).forward is Head.forward:
            raise NotImplementedError(f"{type(self).__name__} needs a method forward(support, query, support_mask)")
        return _through_forward(self, support, support_mask)

    def prepare_groups(self, groups: Sequence[tuple[Tensor, Tensor | None]]) -> list[PreparedClasses]:
        """`prepare` for one support set that comes as several groups of classes, each with its own K and its mask."""
        return [self.prepare(support, mask) for support, mask in groups]

    def numbers_to_prepare(self, features: int) -> int:
        """How many numbers preparing an episode takes, however few shots it has."""
        return 0

    def checked(self, support: Tensor, support_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The support with its masked shots zeroed, and the mask as bool."""
        return _checked(support, support_mask, self.dim)


def _checked(support: Tensor, support_mask: Tensor | None, dim: int | None) -> tuple[Tensor, Tensor | None]:
    check_call(SUPPORT, (support, support_mask))
    check_features("support", support, dim)
    if support_mask is None:
        return support, None
    return torch.where(support_mask.bool().unsqueeze(-1), support, 0), support_mask.bool()


def _through_forward(head: nn.Module, support: Tensor, support_mask: Tensor | None) -> PreparedClasses:
    support, support_mask = _checked(support, support_mask, None)
    classes = ForwardClasses(head, support, support_mask, getattr(head, "takes_leading_dimensions", False))
    classes.transductive = bool(declared_transductive(head))
    return classes


def own_prepare(head: nn.Module | None) -> Head | None:
    """The head, if its `prepare` gives all that its `forward` does."""
    return head if isinstance(head, Head) and head.has_own_prepare else None


def prepare_with(head: nn.Module, support: Tensor, support_mask: Tensor | None) -> PreparedClasses:
    """`prepare` for any head. A `prepare` that was inherited from above the head's `forward` is passed over."""
    own = own_prepare(head)
    return _through_forward(head, support, support_mask) if own is None else own.prepare(support, support_mask)


def declared_transductive(module: nn.Module, methods: Sequence[str] = _SCORING_METHODS) -> bool | None:
    """What any module says of its queries, as `Head.transductive` does. It scores with these methods."""
    if "transductive" not in vars(module) and not _declaration_holds(type(module), methods):
        return None
    declared = module.transductive
    return None if declared is None else bool(declared)


def takes_groups(head: nn.Module | None) -> bool:
    own = own_prepare(head)
    return own is not None and own.takes_groups


def check_head(head: nn.Module) -> None:
    if not isinstance(head, nn.Module):
        raise TypeError(f"head must be an nn.Module, such as ProtoHead(); got {head!r}")
    try:
        inspect.signature(head.forward).bind("support", "query", "support_mask")
    except TypeError:
        raise TypeError(f"head: {type(head).__name__}.forward must take (support, query, support_mask=None)") from None
