"""Trains and tests all five models on FewRel, and writes the tables and a plot. Run it again to continue it."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch

from bench.fewrel import data, tables, worker
from bench.fewrel.runs import RUNS
from fastproto.models import MODELS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.fewrel", description=__doc__)
    data.add_flags(parser, "runs/fewrel")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="by default all")
    schedule = parser.add_mutually_exclusive_group()
    schedule.add_argument("--steps", type=int, default=6000, metavar="N", help="one-episode steps a run (6000)")
    schedule.add_argument("--full", action="store_true", help="the papers' schedules, which call for a GPU")
    parser.add_argument("--episodes", type=int, default=10_000, metavar="N", help="test episodes (10000)")
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at a time (one for each core; on a GPU, 1)")
    args = parser.parse_args()
    if args.jobs is None:
        args.jobs = min(8, torch.get_num_threads()) if args.device == "cpu" else 1
    if min(args.jobs, args.steps, args.episodes) < 1:
        parser.error("--jobs, --steps and --episodes must be at least 1")
    return args


def main() -> None:
    args = parse()
    results = {}
    runs = [run for run in RUNS if run.model in args.models]
    threads = max(1, torch.get_num_threads() // args.jobs)
    pool = ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (threads,))
    try:
        futures = {pool.submit(worker.complete, run, args): run for run in runs}
        for future in as_completed(futures):
            results[futures[future]] = result = future.result()
            accuracy = result["reports"][5]["accuracy"]
            print(f"{len(results)}/{len(runs)} {futures[future].name}: {accuracy:.2%}", file=sys.stderr)
            tables.write(results, args.out)
    except (ValueError, OSError, KeyboardInterrupt) as error:
        for child in multiprocessing.active_children():
            child.terminate()
        sys.exit(f"{str(error) or 'interrupted'}{os.linesep}The same command continues from the last saves.")
    finally:
        pool.shutdown(cancel_futures=True)
    print((args.out / tables.TABLES).read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
