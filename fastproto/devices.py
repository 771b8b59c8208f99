"""What depends on the device: how much work goes into one chunk, and how data gets there."""

import torch
from torch import Tensor

# A chunk that suits a CPU is taken once for each 2.5 GB of a GPU's memory, so 32 times on a card with 80 GB.
_BYTES_FOR_EACH_CPU_CHUNK = 2_500_000_000


def gpu_memory(device: torch.device) -> int:
    """The bytes of memory of a CUDA or ROCm device, and 0 for any other."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def chunk_size(size_on_cpu: int, device: torch.device) -> int:
    """Scales a chunk to the device's memory. A GPU needs large chunks, since each one costs the host its launches."""
    return size_on_cpu * max(1, gpu_memory(device) // _BYTES_FOR_EACH_CPU_CHUNK)


def products_are_exact() -> bool:
    """Whether PyTorch's float32 products are computed in float32."""
    switches = torch.backends, torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)
    return all(getattr(switch, "fp32_precision", "none") in ("none", "ieee") for switch in switches)


def is_capturing(device: torch.device) -> bool:
    """Whether launches are being recorded into a CUDA graph, during which nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`, without waiting for the work that the device has queued."""
    if not x.is_cpu or device.type == "cpu":
        return x.to(device)
    if device.type == "cuda":
        x = x.contiguous().pin_memory()  # a copy from pageable memory may wait, even when it is asked not to
    return x.to(device, non_blocking=True)


def usable_device(device: torch.device | str) -> torch.device:
    """The device with its index, once a tensor has been made and read there."""
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:  # PyTorch raises each of these for some device
        raise ValueError(f"device {str(device)!r} cannot be used: {str(error).splitlines()[0][:200]}") from None
    return probe.device
