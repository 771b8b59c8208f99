"""What `fastproto bench` does."""

from collections.abc import Iterator, Sequence

import torch

from fastproto.arguments import argument, check_at_least
from fastproto.benchmarks.arena import Arena, Group
from fastproto.benchmarks.contest import compete
from fastproto.benchmarks.suite import ALL_WORKLOADS
from fastproto.benchmarks.table import Row, table_rows
from fastproto.benchmarks.workload import Shape
from fastproto.devices import usable_device

_SECONDS_A_VISIT = 0.03
_SHORT_TABLE = ["masked_max_avg_pool", "attention_pool", "conv_max_pool", "weighted_sqdist", "instance_attention"]
_SHORT_TABLE += ["multi_cross_scores", "cross_attention", "maxsim"]


def compare(
    ops: Sequence[str] | None = None,
    *,
    size: str = "20-way",
    shape: Shape | None = None,
    dtype: str = "float32",
    device: str = "cpu",
    passes: Sequence[str] = ("forward", "backward"),
    compile: bool = False,
    visits: int = 2,
) -> Iterator[Row]:
    """A row for each op and pass. `shape` replaces some of the sizes that `size` names."""
    check_at_least(1, visits=visits)
    usable_device(device)
    shapes = _shapes(ops, size, shape or {})
    switches = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    try:
        for op, own_shape in shapes.items():
            for direction in passes:
                arena = Arena(Group(op, size, device, direction == "backward", dtype), own_shape)
                (row,) = table_rows(compete(arena, compile, visits, _SECONDS_A_VISIT))
                yield row | {"size": " ".join(f"{name}={n}" for name, n in arena.shape.items())} if own_shape else row
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = switches


def _shapes(ops: Sequence[str] | None, size: str, shape: Shape) -> dict[str, Shape]:
    """Each op's part of `shape`. By default the ops are those of the short table that have all its sizes."""
    for name, value in shape.items():
        if value < 1:
            raise ValueError(f"{argument('shape')}: {name} must be at least 1, got {value}")
    axes = {op: list(ALL_WORKLOADS[op].shapes["large"]) for op in ops or _SHORT_TABLE}
    unknown = [name for name in shape if not any(name in names for names in axes.values())]
    if not ops:
        axes = {op: names for op, names in axes.items() if size in ALL_WORKLOADS[op].shapes}
    chosen = [op for op, names in axes.items() if ops or set(shape) <= set(names)]
    if unknown or not chosen:
        known = "; ".join(f"{op} has {' '.join(names)}" for op, names in axes.items())
        raise ValueError(f"{argument('shape')}: no op here has {' and '.join(unknown or shape)}; {known}")
    for op in chosen:
        if size not in ALL_WORKLOADS[op].shapes:
            raise ValueError(f"{argument('size')}: {op} has {', '.join(ALL_WORKLOADS[op].shapes)}; got {size!r}")
    return {op: {name: value for name, value in shape.items() if name in axes[op]} for op in chosen}
