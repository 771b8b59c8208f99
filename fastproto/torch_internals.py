"""Every private name of PyTorch that fastproto uses, each with a slower public way for a release that drops it."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
import torch.autograd.profiler
from torch import Tensor
from torch.autograd import forward_ad


def _find(path: str) -> Any:
    """The object with this dotted path below `torch`, or None."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


_has_storage = _find("_C._has_storage")
_count_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_is_transforming = _find("_C._are_functorch_transforms_active")
_has_function_mode = _find("_C._is_torch_function_mode_enabled")
_tracing_state = _find("_C._get_tracing_state")
_is_any_autocast_enabled = _find("_C._is_any_autocast_enabled")
_below_autograd = _find("_C._AutoDispatchBelowAutograd")
_set_key_excluded = _find("_C._SetExcludeDispatchKeyGuard")
_current_raw_stream = _find("_C._cuda_getCurrentRawStream")
_read_precision = _find("_C._get_fp32_precision_getter")
_foreach_add = _find("_foreach_add_")
_foreach_mul = _find("_foreach_mul_")
_raw_indices = _find("Tensor._indices")
_raw_values = _find("Tensor._values")
_profiler = torch.autograd.profiler

_KNOWS_DUAL_LEVEL = hasattr(forward_ad, "_current_level")
_CAN_SEE_OBSERVERS = hasattr(_profiler, "_is_profiler_enabled") and all(
    [_has_storage, _count_dispatch_modes, _is_transforming, _has_function_mode, _tracing_state]
)
_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)

# The file of PyTorch's own extension module, or None. A handle to it finds the symbols of the libraries that it links.
EXTENSION_FILE: str | None = _find("_C.__file__")


def can_skip_dispatcher(tensors: Sequence[Any]) -> bool:
    """Whether these are ordinary tensors, and no mode, transform, tracer or profiler has to see the call."""
    if not _CAN_SEE_OBSERVERS:
        return False
    for x in tensors:
        if x is not None and (type(x) not in _ORDINARY_TYPES or not _has_storage(x) or x.is_neg() or x.is_nested):
            return False
    return not (
        _count_dispatch_modes()
        or _is_transforming()
        or _has_function_mode()
        or _tracing_state()
        or _profiler._is_profiler_enabled
    )


def is_in_forward_mode(tensors: Sequence[Any]) -> bool:
    """Whether a forward-mode derivative may be wanted."""
    if _KNOWS_DUAL_LEVEL:
        return forward_ad._current_level >= 0
    return any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def may_autocast(x: Tensor) -> bool:
    if _is_any_autocast_enabled:
        return _is_any_autocast_enabled()
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def call_below_autograd(op: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Calls a registered op from its own autograd kernel, without entering that kernel again."""
    if _below_autograd:
        with _below_autograd():
            return op(*args)
    with torch.inference_mode():
        results = op(*args)
    # Autograd refuses tensors that were made in inference mode, and accepts their copies.
    return results.clone() if isinstance(results, Tensor) else type(results)(x.clone() for x in results)


def autograd_restored() -> AbstractContextManager[Any]:
    """Switches autograd on again inside an op's implementation, where the dispatcher has switched it off."""
    if _set_key_excluded:
        return _set_key_excluded(torch.DispatchKey.AutogradFunctionality, False)
    return torch.inference_mode(False)


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its search for torch.func's wrappers, which `can_skip_dispatcher` has ruled out."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def implement_for_transforms(library: torch.library.Library, op: Any, function: Callable[..., Any]) -> None:
    """Has `function` run before torch.func's own dispatch, which is where an `autograd.Function` can be transformed.

    Without this dispatch key, the ops work everywhere except under torch.func.
    """
    key = "FuncTorchDynamicLayerFrontMode"
    if hasattr(torch.DispatchKey, key):
        library.impl(op, function, key)


def precision_reader(work: str) -> Callable[[], str]:
    """Reads a GPU's switch for float32 in "matmul" or "conv", which is "tf32" where that is allowed."""
    if _read_precision:
        return functools.partial(_read_precision, "cuda", work)
    switch = torch.backends.cuda.matmul if work == "matmul" else torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return lambda: switch.fp32_precision


def current_stream_handle(device_index: int) -> int:
    if _current_raw_stream:
        return _current_raw_stream(device_index)
    return torch.cuda.current_stream(device_index).cuda_stream


def add_each(totals: list[Tensor], terms: list[Tensor]) -> None:
    """Adds each term to its total, in one launch if possible."""
    if _foreach_add:
        _foreach_add(totals, terms)
        return
    for total, term in zip(totals, terms, strict=True):
        total.add_(term)


def scale_each(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiplies them in place by one number, in one launch if possible."""
    if _foreach_mul and tensors:
        _foreach_mul(tensors, factor)
        return
    for x in tensors:
        x.mul_(factor)


def sparse_entries(x: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's indices and values. Indices may repeat, since `coalesce` would wait for a GPU."""
    if _raw_indices and _raw_values:
        return _raw_indices(x), _raw_values(x)
    x = x.coalesce()
    return x.indices(), x.values()


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x · weightᵀ by oneDNN, for the benchmarks. The public way copies its operands to another layout and back."""
    with suppress(AttributeError):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return torch.ops.aten.mkldnn_linear(x.to_mkldnn(), weight.to_mkldnn()).to_dense()


def unregister(library: torch.library.Library) -> None:
    """Takes back its kernels now. Without the method, that happens when the library is deleted."""
    with suppress(AttributeError):
        library._destroy()
