"""Checks of the arguments that encoders and heads take."""

from torch import Tensor


def check_features(name: str, x: Tensor, dim: int | None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"head: {name} must be a tensor, got {type(x).__name__}")
    if dim is not None and x.shape[-1:] != (dim,):
        raise ValueError(f"head: {name} must have the head's {dim} features, got shape {tuple(x.shape)}")


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")
