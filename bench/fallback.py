"""Times each op on the `torch` back end beside plain eager PyTorch, on the CPU, and gives its workspace."""

import argparse

import fastproto
from fastproto.benchmarks.arena import Arena, Group
from fastproto.benchmarks.contest import SLOW_CALL, best_seconds
from fastproto.benchmarks.machine import peak_bytes
from fastproto.benchmarks.suite import ALL_WORKLOADS, WITH_GPU_KERNELS
from fastproto.benchmarks.table import number
from fastproto.data.markdown import aligned
from fastproto.ops.core.execute import as_tuple

VISITS = 4
SECONDS_A_VISIT = 0.1
VERY_SLOW_CALL = 3  # seconds; such a call is made only once


def _is_due(name: str, visit: int, best: dict[str, float]) -> bool:
    return visit == 0 or best[name] < (VERY_SLOW_CALL if visit == 1 else SLOW_CALL)


def cells(group: Group) -> list[str]:
    """Our milliseconds, the speed-up, and our workspace in MB."""
    arena = Arena(group)
    calls = {form: arena.bind(getattr(arena.workload, form), arena.args, arena.grads) for form in ("fused", "plain")}
    results: list[int] = []
    with fastproto.use_backend("torch"):
        peak = peak_bytes(lambda: results.extend(x.nbytes for x in as_tuple(calls["fused"]())), "cpu")
        seconds = best_seconds(calls, VISITS, SECONDS_A_VISIT, is_due=_is_due)  # type: ignore[arg-type]
    outputs = sum(results) + group.backward * sum(x.nbytes for x in arena.grads)
    workspace = "–" if peak is None else f"{max(0, peak - outputs) / 1e6:.0f}"
    return [number(1e3 * seconds["fused"]), number(seconds["plain"] / seconds["fused"]), workspace]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.fallback", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=ALL_WORKLOADS, default=WITH_GPU_KERNELS, metavar="OP")
    parser.add_argument("--size", default="large", help="(large)")
    args = parser.parse_args()
    table = [["op", "forward ms", "× plain", "extra MB", "with backward ms", "× plain", "extra MB"]]
    for op in args.ops:
        table.append([op, *(x for backward in (False, True) for x in cells(Group(op, args.size, "cpu", backward)))])
    print("\n".join(aligned(table, left=1)))


if __name__ == "__main__":
    main()
