"""Gives eager PyTorch another library's matrix product. On some processors its own is a third as fast."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fastproto.torch_internals import onednn_linear, unregister

_LEAST_FOR_A_CALL = 1 << 20  # multiplications; a batch of smaller products stays with PyTorch
_SPINNING = 0.15  # seconds for which OpenBLAS's threads stay busy after a call, and would slow the next contender

Product = Callable[[Tensor, Tensor], Tensor]


def onednn_product(a: Tensor, b: Tensor) -> Tensor:
    if a.dim() == 2:
        is_dense = b.is_contiguous() or b.T.is_contiguous()  # other strides get a kernel a thousand times slower
        return onednn_linear(a, b.T if is_dense else b.T.contiguous())
    if a[0].numel() * b.shape[-1] < _LEAST_FOR_A_CALL:
        return torch.bmm(a, b, out=a.new_empty(0))
    return torch.stack(list(map(onednn_product, a, b)))


def numpy_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.from_numpy(a.detach().numpy() @ b.detach().numpy())


LIBRARIES: dict[str, Product] = {"onednn": onednn_product, "numpy": numpy_product}


def _adding(product: Product) -> Callable[..., Tensor]:
    def add_product(start: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        result = product(a, b)
        return (result if alpha == 1 else result.mul_(alpha)).add_(start, alpha=beta)

    return add_product


@contextmanager
def products_of(library: str) -> Iterator[None]:
    """Within it, PyTorch's products on the CPU are that library's, in backward too. Any other name changes nothing."""
    if library not in LIBRARIES:
        yield
        return
    product = LIBRARIES[library]
    kernels: dict[str, Callable[..., Tensor]] = {"mm": product, "bmm": product}
    kernels |= {"addmm": _adding(product), "baddbmm": _adding(product)}
    kernels["addmm_"] = lambda total, a, b: total.add_(product(a, b))
    overrides = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in kernels.items():
                overrides.impl(name, kernel, "CPU")
        yield
    finally:
        unregister(overrides)
        if library == "numpy":
            time.sleep(_SPINNING)
