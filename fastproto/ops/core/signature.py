"""An op's arguments and results, declared once: checks, shapes, dtypes and schema all follow from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

PLANS_KEPT = 1024
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
MASKS = (torch.bool, *(getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)))


@dataclass(frozen=True)
class Input:
    name: str
    dims: str  # the trailing dimensions, as in "N K D"; "4D" is four times D, and "2" is 2
    optional: bool = False
    is_mask: bool = False
    leading: bool = True  # whether it may have leading dimensions
    is_labels: bool = False  # integers that, like a mask, have no gradient

    @property
    def rank(self) -> int:
        return self.dims.count(" ") + 1

    @property
    def shape(self) -> str:
        return f"({'..., ' if self.leading else ''}{self.dims.replace(' ', ', ')})"


def layer(name: str, dims: str, optional: bool = False) -> Input:
    """A layer's weight or bias."""
    return Input(name, dims, optional, leading=False)


def mask(name: str, dims: str) -> Input:
    return Input(name, dims, optional=True, is_mask=True)


class Plan(NamedTuple):
    """The shapes and dtypes that a valid call will return."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    device_type: str
    empty: bool  # some input has no elements
    outputs: tuple[tuple[tuple[int, ...], torch.dtype], ...]  # each shape with its dtype
    sizes: dict[str, int]  # of each axis
    operands: tuple[Any, ...]  # the device, and each input's dtype or None


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]  # the trailing dimensions of each
    widens: bool = False  # half-precision inputs give a float32 result
    scalar: str | None = None  # the name of a plain number that follows the tensors
    options: str = ""  # the schema of further plain arguments, which have no defaults
    positions: int = 0  # how many of the outputs, the last, are int64 positions
    # An extra check of the sizes, which returns an error message or None.
    check_sizes: Callable[[Mapping[str, int]], str | None] | None = None
    # A check of the arguments' contents, which raises. It runs on real tensors, before forward.
    check_values: Callable[[Sequence[Any]], None] | None = None
    _plans: dict[tuple[Any, ...], Plan] = field(default_factory=dict, compare=False, repr=False)

    @property
    def has_scale(self) -> bool:
        """Whether the first of the plain arguments is a float."""
        return bool(self.scalar) or self.options.startswith("float")

    def parameters(self, defaults: bool) -> str:
        """The parameter list of a torch.library schema."""
        none = "=None" if defaults and self.inputs[-1].optional else ""
        parts = [f"Tensor? {arg.name}{none}" if arg.optional else f"Tensor {arg.name}" for arg in self.inputs]
        if self.scalar:
            parts.append(f"float {self.scalar}{'=1.0' if defaults else ''}")
        if self.options:
            parts.append(self.options)
        return ", ".join(parts)

    def with_defaults(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """Puts back the trailing defaults that PyTorch's dispatcher leaves out."""
        defaults = [None] * len(self.inputs) + ([1.0] if self.scalar else [])
        return (*args, *defaults[len(args) :])

    def plan(self, args: Sequence[Any]) -> Plan:
        """`check`, for real tensors. Checking costs more than a 5-way episode's arithmetic, so plans are cached."""
        key: tuple[Any, ...] = ()
        for x in args[: len(self.inputs)]:
            key += (None,) if x is None else (x.shape, x.dtype, x.device)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= PLANS_KEPT:
                self._plans.clear()
            plan = self._plans[key] = self.check(args)
        return plan

    def check_types(self, args: Sequence[Any]) -> None:
        for arg, value in zip(self.inputs, args, strict=False):
            if value is None and arg.optional:
                continue
            if not isinstance(value, Tensor):
                raise TypeError(f"{self.name}: {arg.name} must be a tensor {arg.shape}, got {type(value).__name__}")
            if value.layout != torch.strided or value.is_nested:
                raise TypeError(f"{self.name}: {arg.name} must be a dense tensor, not a sparse or nested one")

    def check(self, args: Sequence[Any]) -> Plan:
        """Raises TypeError or ValueError, naming the argument, unless the call is valid. Sizes may be symbolic."""
        self.check_types(args)
        given = [(arg, value) for arg, value in zip(self.inputs, args, strict=False) if value is not None]
        first_arg, first = given[0]
        dtype = first.dtype
        sizes = _Sizes()
        batch: list[int] = []
        for arg, value in given:
            self._check_dtype(arg, value.dtype, first.dtype)
            if not arg.is_mask:
                dtype = torch.promote_types(dtype, value.dtype)
            if value.device != first.device:
                raise ValueError(
                    f"{self.name}: {arg.name} must be on {first.device} like {first_arg.name}, got {value.device}"
                )
            batch = self._check_shape(arg, value, sizes, batch)

        problem = self.check_sizes and self.check_sizes(sizes.values)
        if problem:
            raise ValueError(f"{self.name}: {problem}")
        if self.widens:
            dtype = torch.promote_types(dtype, torch.float32)
        shapes = tuple((*batch, *map(sizes.of, dims.split())) for dims in self.outputs)
        dtypes = (dtype,) * (len(self.outputs) - self.positions) + (torch.int64,) * self.positions
        empty = any(size == 0 for _, value in given for size in value.shape)
        operands = (first.device, *[x if x is None else x.dtype for x in args[: len(self.inputs)]])
        outputs = tuple(zip(shapes, dtypes, strict=True))
        return Plan(shapes, dtypes, first.device.type, empty, outputs, sizes.values, operands)

    def _check_shape(self, arg: Input, value: Tensor, sizes: "_Sizes", batch: list[int]) -> list[int]:
        """Adds the argument's dimensions to `sizes`, and returns `batch` broadcast with its leading ones."""

        def wrong_shape(reason: str = "") -> ValueError:
            return ValueError(f"{self.name}: {arg.name} must have shape {arg.shape}{reason}, got {tuple(value.shape)}")

        if value.dim() < arg.rank or (value.dim() > arg.rank and not arg.leading):
            raise wrong_shape()
        dims = list(zip(arg.dims.split(), value.shape[-arg.rank :], strict=True))
        for dim, size in dims:
            sizes.learn(dim, size, arg.name)
        for dim, size in dims:
            if size != sizes.of(dim):
                raise wrong_shape(sizes.explain(dim))
        merged = _broadcast(batch, value.shape[: -arg.rank])
        if merged is None:
            raise wrong_shape(f" with leading dimensions that broadcast with {tuple(batch)}")
        return merged

    def _check_dtype(self, arg: Input, dtype: torch.dtype, first: torch.dtype) -> None:
        problem = f"{self.name}: {arg.name} must be"
        if arg.is_labels:
            if dtype not in MASKS or dtype == torch.bool:
                raise TypeError(f"{problem} integer, got {dtype}")
        elif arg.is_mask:
            if dtype not in MASKS:
                raise TypeError(
                    f"{problem} bool or integer, got {dtype}; pass `{arg.name} != 0` for a 1/0 mask, "
                    f"or `{arg.name} == 0` for an additive 0/-inf mask"
                )
        elif dtype not in FLOATS:
            raise TypeError(f"{problem} float32, float64, bfloat16 or float16, got {dtype}")
        elif (dtype == torch.float64) != (first == torch.float64):
            raise TypeError(
                f"{problem} {first} like {self.inputs[0].name}, got {dtype}; float64 mixes with no other dtype"
            )


class _Sizes:
    """The size of each dimension's letter, as the first argument that had it gave it."""

    def __init__(self) -> None:
        self.values: dict[str, int] = {}
        self.sources: dict[str, str] = {}

    def learn(self, dim: str, size: int, source: str) -> None:
        if not dim[0].isdigit() and dim not in self.values:
            self.values[dim] = size
            self.sources[dim] = source

    def of(self, dim: str) -> int:
        """The size of "D", of "4D" or of "2"."""
        if dim.isdigit():
            return int(dim)
        return int(dim[0]) * self.values[dim[1:]] if dim[0].isdigit() else self.values[dim]

    def explain(self, dim: str) -> str:
        return "" if dim.isdigit() else f" with {dim} = {self.of(dim)} as in {self.sources[dim.lstrip('1234')]}"


def _broadcast(a: Sequence[int], b: Sequence[int]) -> list[int] | None:
    rank = max(len(a), len(b))
    pairs = list(zip([1] * (rank - len(a)) + list(a), [1] * (rank - len(b)) + list(b), strict=True))
    if any(x != 1 and y != 1 and x != y for x, y in pairs):
        return None
    return [y if x == 1 else x for x, y in pairs]
