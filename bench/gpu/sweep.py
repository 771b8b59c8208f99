"""Times the neighbours of each row of `fastproto/kernels/tiles.py`, and prints the best.

A neighbour has one size halved or doubled. Copy the winners into the table, and run it again until none is left.
"""

import argparse
import contextlib
import itertools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import fastproto
from bench.gpu.options import add_run_options, parse
from bench.gpu.processes import append_record, read_records, run_tasks
from bench.gpu.timing import cold_calls, measure
from fastproto.benchmarks.arena import Arena, Group, Record, failure
from fastproto.benchmarks.table import number
from fastproto.data.markdown import aligned
from fastproto.diagnostics.processes import Task, workers

SECONDS = 540

# For each row of the table, the benchmark that runs its kernel, and whether that is in backward.
BENCHMARKS = {
    "masked_pool": ("masked_max_avg_pool", False),
    "masked_pool_backward": ("masked_max_avg_pool", True),
    "attention_pool": ("attention_pool", False),
    "attention_pool_backward": ("attention_pool", True),
    "distances": ("weighted_sqdist", False),
    "distances_query_gradient": ("weighted_sqdist", True),
    "distances_class_gradients": ("weighted_sqdist", True),
    "instance_scores": ("instance_scores", False),
    "instance_scores_backward": ("instance_scores", True),
    "attended_distances": ("attended_sqdist", False),
    "attended_logit_gradient": ("attended_sqdist", True),
    "attended_vector_gradients": ("attended_sqdist", True),
    "cross_attention": ("cross_attention", False),
    "cross_attention_backward": ("cross_attention", True),
    "multi_cross_hidden_layer": ("multi_cross_scores", False),
    "multi_cross_vector_gradients": ("multi_cross_scores", True),
    "multi_cross_weight_gradients": ("multi_cross_scores", True),
    "conv_max_pool": ("conv_max_pool", False),
    "conv_token_gradient": ("conv_max_pool", True),
    "conv_filter_gradients": ("conv_max_pool", True),
    "search": ("nearest_prototypes", False),
    "weighted_search": ("weighted_nearest_prototypes", False),
    "chosen_pairs": ("nearest_prototypes", True),
    "class_products": ("tip_adapter", False),
    "class_search": ("nnshot", False),
    "class_distances": ("soft_nearest", False),
    "segment_pool": ("segment_pool", False),
    "segment_pool_backward": ("segment_pool", True),
}


class Sweep(NamedTuple):
    records: Path
    device: str  # "cpu" in a rehearsal, which runs Triton's interpreter
    size: str
    shape: dict[str, int]  # sizes that replace the benchmark's


def neighbours(sizes: dict[str, int]) -> Iterator[dict[str, int]]:
    """The changes to try, beginning with none."""
    yield {}
    for name, value in sizes.items():
        others = {"num_stages": (value - 1, value + 1), "maxnreg": (value - 32, value + 32)}
        yield from ({name: other} for other in others.get(name, (value // 2, value * 2)) if other >= 1)


def _trials(sweep: Sweep, kernel: str, precision: str) -> Iterator[tuple[Arena, dict[str, int]]]:
    """Puts each neighbour into the table in turn, in this process alone."""
    from fastproto.kernels import tiles  # Triton must not be imported before TRITON_INTERPRET is set

    op, backward = BENCHMARKS[kernel]
    arena = Arena(Group(op, sweep.size, sweep.device, backward, precision), sweep.shape)
    sizes = tiles.sizes_of(kernel, arena.args[0].dtype, arena.shape["D"])
    with fastproto.use_backend("triton"):
        for change in neighbours(sizes):
            tiles.TABLE[kernel] = tiles.Tiles(sizes | change)
            tiles.options.cache_clear()
            yield arena, change


def compile_neighbours(sweep: Sweep, kernel: str, precision: str) -> None:
    for arena, _ in _trials(sweep, kernel, precision):
        with contextlib.suppress(Exception):  # it fails again, and is marked, when it is timed
            arena.bind(arena.workload.fused, arena.args, arena.grads)()


def time_neighbours(sweep: Sweep, kernel: str, precision: str) -> None:
    for arena, change in _trials(sweep, kernel, precision):
        try:
            facts = arena.judge(arena.workload.fused) | measure(cold_calls(arena, arena.workload.fused), sweep.device)
        except Exception as error:  # such as a tile that does not fit in shared memory
            facts = failure(error)
        append_record(sweep.records, {"kernel": kernel, "precision": precision, "change": change, **facts})


def markdown(records: list[Record]) -> str:
    table = [["row", "precision", "best change", "table ms", "best ms", "× table", "tried", "failed or inexact"]]
    for names, group in itertools.groupby(records, lambda record: (record["kernel"], record["precision"])):
        trials = list(group)
        present = trials[0]
        sound = [trial for trial in trials if not trial["mark"]]
        counts = [str(len(trials)), str(len(trials) - len(sound))]
        if present["mark"]:
            table.append([*names, f"the table's own sizes are marked {present['mark']}", "–", "–", "–", *counts])
            continue
        best = min(sound, key=lambda trial: trial["seconds"])
        change = ", ".join(f"{name}={value}" for name, value in best["change"].items()) or "none"
        figures = [1e3 * present["seconds"], 1e3 * best["seconds"], present["seconds"] / best["seconds"]]
        table.append([*names, change, *map(number, figures), *counts])
    return "\n".join(aligned(table, left=3))


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser("python -m bench.gpu.sweep", description=__doc__)
    add_run_options(parser, SECONDS)
    parser.add_argument("--rows", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS), metavar="ROW")
    parser.add_argument("--features", type=int, metavar="D", help="in place of each benchmark's own")
    args = parse(parser)
    sweep = Sweep(args.out / "sweep.jsonl", "cuda", "large", {"D": args.features} if args.features else {})
    if args.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
        sweep = sweep._replace(device="cpu", size="5-way")
    sweep.records.unlink(missing_ok=True)

    cases = list(itertools.product(args.rows, args.precisions))
    run_tasks([Task(compile_neighbours, case) for case in cases], sweep, workers(), started + args.seconds / 2)
    troubles = run_tasks([Task(time_neighbours, case) for case in cases], sweep, 1, started + args.seconds)
    records = read_records(sweep.records)
    print(markdown(records))
    for task, reason in troubles.items():
        print(f"- {' '.join(task.args)} {reason}")
    return 1 if troubles or any(record["mark"] for record in records if not record["change"]) else 0


if __name__ == "__main__":
    sys.exit(main())
