"""Trains each model from several seeds, and says which gaps to ProtoNet are real. Run it again to continue it."""

import argparse

from bench.fewrel import data, worker
from bench.fewrel.runs import Run
from bench.fewrel.tables import NAMES
from fastproto.episodes import compare


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.fewrel.gaps", description=__doc__)
    data.add_flags(parser, "runs/fewrel")
    others = [name for name in NAMES if name != "proto"]
    parser.add_argument("--models", nargs="+", choices=others, default=others, help="by default all")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="training seeds a model (3)")
    parser.add_argument("--steps", type=int, default=6000, metavar="N", help="one-episode steps a run (6000)")
    parser.add_argument("--episodes", type=int, default=10_000, metavar="N", help="test episodes (10000)")
    args = parser.parse_args()

    reported = data.read_relations(tuple(args.train), args.test).reported
    for model in args.models:
        groups = {
            NAMES[name]: [worker.trained(Run(name, seed=seed), args, args.steps) for seed in range(args.seeds)]
            for name in ("proto", model)
        }
        setting = Run(model).testing(5, args.episodes, full=False)
        print(compare(reported, groups, **setting), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
