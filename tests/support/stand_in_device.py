"""A second device, which is as strict as a GPU and keeps its values on the CPU.

Importing this registers the device for the whole process, so only a process of its own may do that.
Inside `with active() as log:`, pass `device=NAME`. Mixing devices raises, and `log` counts the places in fastproto that
would wait for the device or that make float64 there.
"""

import inspect
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "standin"
aten = torch.ops.aten
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
# The host must read a value to give these their result, or its shape.
READS_BACK = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "bincount"}
READS_BACK |= {"_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd"}
COMPOSITES = {"to", "item", "contiguous", "is_nonzero"}  # in inference mode, these arrive whole


class DeviceModule(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to a GPU. The device draws from the CPU's generator."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def synchronize(self, device=None):
        pass

    def device(self, device):
        return nullcontext()

    def is_current_stream_capturing(self):
        return False


backend_registration._setup_privateuseone_for_python_backend(NAME, backend_module=DeviceModule())
DEVICE = torch.device(NAME, 0)


@dataclass
class Log:
    """Each key is a file and a line."""

    waits: Counter = field(default_factory=Counter)
    float64: Counter = field(default_factory=Counter)
    calls: Counter = field(default_factory=Counter)  # by the op's name


_logs = [Log()]


def caller():
    """The innermost line of fastproto that is running."""
    frame = inspect.currentframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("fastproto."):
        frame = frame.f_back
    return "outside fastproto" if frame is None else f"{frame.f_globals['__name__']}:{frame.f_lineno}"


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, x):
        layout = {"strides": x.stride(), "storage_offset": x.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, x.shape, dtype=x.dtype, device=DEVICE, **layout)
        tensor.on_cpu = x
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({self.on_cpu})"

    def __deepcopy__(self, memo):
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copied, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copied

    def tolist(self):
        return self.detach().cpu().tolist()


def is_on_device(x):
    return isinstance(x, DeviceTensor)


def dispatch(op, args, kwargs):
    name = op.overloadpacket.__name__
    if name == "_has_compatible_shallow_copy_type":
        return type(args[0]) is type(args[1])
    if name in COMPOSITES:
        with Dispatching():
            return op.decompose(*args, **kwargs)
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    reads_device = any(map(is_on_device, tensors))
    target = kwargs.get("device")
    writes_device = reads_device if target is None else torch.device(target).type == NAME
    if not (reads_device or writes_device):
        return op(*args, **kwargs)

    refuse_what_a_gpu_would(op, args, kwargs, tensors)
    log = _logs[-1]
    log.calls[name] += 1
    if would_wait(op, args, kwargs, writes_device):
        log.waits[caller()] += 1
    result = run_on_cpu(op, args, kwargs)
    if name == "copy_":
        return args[0]
    if not writes_device:
        return result
    if any(isinstance(x, torch.Tensor) and x.dtype == torch.float64 for x in tree_leaves(result)):
        log.float64[caller()] += 1
    result = tree_map_only(torch.Tensor, DeviceTensor, result)
    if op.namespace != "aten" or op.is_view or name.startswith(("_foreach", "_fused")):
        return result
    return return_and_correct_aliasing(op, args, kwargs, result)


def refuse_what_a_gpu_would(op, args, kwargs, tensors):
    """A GPU takes a single number from the CPU, and indices."""
    name = op.overloadpacket.__name__
    if name in ("copy_", "_to_copy"):
        return
    checked = [args[0], *args[2:3]] if op in INDEXING else tensors
    has_cpu_data = any(not is_on_device(x) and x.dim() > 0 for x in checked)
    writes_to_cpu = op._schema.is_mutable and not is_on_device(tensors[0])
    if any(map(is_on_device, tensors)) and (has_cpu_data or writes_to_cpu):
        raise RuntimeError(f"{op} mixes devices at {caller()}")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} is given a generator of the CPU at {caller()}")
    if name in ("mm", "bmm", "addmm") and not tensors[0].is_floating_point():
        raise RuntimeError(f"{op} multiplies integers at {caller()}")


def would_wait(op, args, kwargs, writes_device):
    if op is aten._to_copy.default:
        return is_on_device(args[0]) != writes_device and not kwargs.get("non_blocking")
    if op is aten.copy_.default:
        return is_on_device(args[0]) != is_on_device(args[1]) and args[1].dim() > 0 and not any(args[2:])
    if op in INDEXING:
        indices = [x for x in args[1] if x is not None]
        return any(x.dtype == torch.bool or (not is_on_device(x) and x.dim() > 0) for x in indices)
    if op is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return op.overloadpacket.__name__ in READS_BACK


def run_on_cpu(op, args, kwargs):
    args, kwargs = tree_map_only(DeviceTensor, lambda x: x.on_cpu, (args, kwargs))
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cpu")
    with torch._C._DisableTorchDispatch():
        return op(*args, **kwargs)


class Dispatching(TorchDispatchMode):
    """Also sees the calls that make a tensor on the device out of none."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


class BeforeDispatch(TorchFunctionMode):
    """Takes over the functions that look for a device's native code before they dispatch."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        first = args[0] if args else None
        if function in (torch.tensor, torch.as_tensor) and not is_on_device(first):
            if torch.device(kwargs.get("device") or "cpu").type == NAME:
                return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        elif not is_on_device(first):
            pass
        elif function is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", first.dtype)).to(DEVICE)
        elif function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            values = [x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=first.dtype) for x in args[2:]]
            return function(first, with_lists_as_tensors(args[1]), *values)
        elif function in (torch.lstm, torch.conv1d, torch.conv2d):
            on_cpu = tree_map_only(DeviceTensor, lambda x: Moved.apply(x, "cpu"), args)
            return tree_map_only(torch.Tensor, lambda x: Moved.apply(x, DEVICE), function(*on_cpu, **kwargs))
        return function(*args, **kwargs)


class Moved(torch.autograd.Function):
    """A copy that a real device would not need, and which counts as no wait in either direction."""

    @staticmethod
    def forward(ctx, x, device):
        ctx.source = x.device
        return x.to(device, non_blocking=True)

    @staticmethod
    def backward(ctx, grad):
        return grad.to(ctx.source, non_blocking=True), None


def with_lists_as_tensors(index):
    if isinstance(index, tuple):
        return tuple(map(with_lists_as_tensors, index))
    return torch.tensor(index, dtype=None if index else torch.long) if isinstance(index, list) else index


@contextmanager
def active():
    """Gives a new `Log`."""
    _logs.append(Log())
    try:
        with Dispatching(), BeforeDispatch(), torch.autograd.set_multithreading_enabled(False):
            yield _logs[-1]
    finally:
        _logs.pop()
