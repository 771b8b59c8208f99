"""Plots MLMAN's lead over ProtoNet against the queries seen in training. Run it again to continue it.

Both are trained on the same 20-way 5-shot episodes, with one query a class. Both are tested at intervals on the same
5-way 5-shot episodes of the test relations, and nothing is chosen by those tests.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from bench.fewrel import data
from fastproto.data.markdown import aligned
from fastproto.episodes import train

WAY = 20
POINTS = 8
PUBLISHED_LEAD = 3.6

Curve = dict[int, float]  # the accuracy in percent, after so many training queries


def learning_curve(model: str, args: argparse.Namespace) -> Curve:
    relations = data.read_relations(tuple(args.train), args.test)
    interval = max(1, args.steps // POINTS)
    checkpoint = train(
        relations.training,
        model,
        way=WAY,
        queries=1,
        batch=1,
        steps=args.steps,
        val=relations.reported,
        val_every=interval,
        val_episodes=args.episodes,
        vectors=data.read_word_vectors(args.vectors),
        out=args.out / model,
        save_every=interval,
        resume=True,
        device=args.device,
    )
    return {WAY * entry["step"]: 100 * entry["val_accuracy"] for entry in checkpoint.training["history"]}


def plot(proto: Curve, mlman: Curve, path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    accuracy, lead = figure.subplots(1, 2)
    thousands = [queries / 1000 for queries in proto]
    accuracy.plot(thousands, list(proto.values()), marker="o", label="ProtoNet")
    accuracy.plot(thousands, list(mlman.values()), marker="o", label="MLMAN")
    accuracy.set(xlabel="training queries, thousands", ylabel="5-way 5-shot accuracy, %")
    accuracy.legend()
    lead.plot(thousands, [mlman[queries] - proto[queries] for queries in proto], "o-", color="black", label="measured")
    lead.axhline(PUBLISHED_LEAD, linestyle="--", color="grey", label="published")
    lead.axhline(0, linewidth=0.5, color="grey")
    lead.set(xlabel="training queries, thousands", ylabel="MLMAN's lead, points")
    lead.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.fewrel.lead", description=__doc__)
    data.add_flags(parser, "runs/fewrel-lead")
    parser.add_argument("--steps", type=int, default=6000, metavar="N", help="one-episode steps (6000)")
    parser.add_argument("--episodes", type=int, default=2000, metavar="N", help="test episodes for each point (2000)")
    args = parser.parse_args()

    proto = learning_curve("proto", args)
    mlman = learning_curve("mlman", args)
    plot(proto, mlman, args.out / "lead.png")
    table = [["queries seen", "ProtoNet, %", "MLMAN, %", "lead, points"]]
    for queries in proto:
        lead = mlman[queries] - proto[queries]
        table.append([f"{queries:,}", f"{proto[queries]:.1f}", f"{mlman[queries]:.1f}", f"{lead:+.1f}"])
    print(*aligned(table, 0), sep="\n")


if __name__ == "__main__":
    main()
