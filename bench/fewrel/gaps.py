"""Trains each model from several seeds, and says which gaps are real. Run it again to continue it."""

import argparse

from bench.fewrel import data, worker
from bench.fewrel.runs import ABLATIONS, Run
from bench.fewrel.tables import NAMES
from fastproto.episodes import compare


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.fewrel.gaps", description=__doc__)
    data.add_flags(parser, "runs/fewrel")
    others = [name for name in NAMES if name != "proto"]
    parser.add_argument("--models", nargs="+", choices=others, default=others, help="by default all")
    parser.add_argument("--shot", type=int, default=5, metavar="K", help="in training and in testing (5)")
    parser.add_argument("--noise", type=float, default=0.0, metavar="RATE", help="in training and in testing (0)")
    text = "compare each model with itself without one of its parts, instead of with ProtoNet"
    parser.add_argument("--ablations", action="store_true", help=text)
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="training seeds a model (3)")
    parser.add_argument("--steps", type=int, default=6000, metavar="N", help="one-episode steps a run (6000)")
    parser.add_argument("--episodes", type=int, default=10_000, metavar="N", help="test episodes (10000)")
    return parser.parse_args()


def compared_runs(run: Run, ablations: bool) -> dict[str, Run]:
    """The rows of one comparison, by their names. The first is what the others are measured against."""
    if not ablations:
        return {NAMES["proto"]: run._replace(model="proto"), NAMES[run.model]: run}
    parts = ABLATIONS.get(run.model, ())
    reduced = {f"without {part.replace('_', ' ')}": run._replace(without=part) for part in parts}
    return {NAMES[run.model]: run, **reduced}


def main() -> None:
    args = parse()
    reported = data.read_relations(tuple(args.train), args.test).reported
    for model in args.models:
        if args.ablations and model not in ABLATIONS:
            print(f"{NAMES[model]} has no part to leave out.", end="\n\n")
            continue
        run = Run(model, args.shot, args.noise)
        groups = {
            name: [worker.trained(row._replace(seed=seed), args, args.steps) for seed in range(args.seeds)]
            for name, row in compared_runs(run, args.ablations).items()
        }
        setting = run.testing(5, args.episodes, full=False)
        print(compare(reported, groups, **setting), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
