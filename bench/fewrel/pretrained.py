"""Fine-tunes a pretrained encoder with the relations' descriptions, and tests it. Run it again to continue it.

To train BERT-base as the published models do, pass `--encoder google-bert/bert-base-uncased --rate 2e-5 --steps 3000
--device cuda`. That has not been run. For all-mpnet-base-v2, only the settings in docs/results.md have been tried.
"""

import argparse
import time
from pathlib import Path
from typing import Any

from bench.fewrel import data
from fastproto.data import read_examples
from fastproto.data.markdown import aligned
from fastproto.episodes import Checkpoint, evaluate, train
from fastproto.models.encoders.pretrained import DEFAULT_ENCODER
from fastproto.settings.names import PRECISIONS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.fewrel.pretrained", description=__doc__)
    data.add_flags(parser, "runs/fewrel-pretrained", with_vectors=False)
    parser.add_argument("--descriptions", type=Path, required=True, metavar="FILE", help="FewRel's pid2name.json")
    parser.add_argument("--other-domain", type=Path, metavar="FILE", help="such as val_pubmed.json")
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--precision", choices=PRECISIONS, default="float32")
    parser.add_argument("--steps", type=int, default=600, metavar="N", help="one-episode steps (600)")
    parser.add_argument("--way", type=int, default=24, metavar="N", help="relations a step (24)")
    parser.add_argument("--rate", type=float, default=1e-4, help="of AdamW (1e-4)")
    parser.add_argument("--checks", type=int, default=3, metavar="N", help="on the held-out relations (3)")
    parser.add_argument("--episodes", type=int, default=10_000, metavar="N", help="test episodes (10000)")
    return parser.parse_args()


def tuned(relations: data.Relations, args: argparse.Namespace) -> Checkpoint:
    interval = max(1, args.steps // args.checks)
    return train(
        relations.training,
        "proto",
        encoder=args.encoder,
        finetune=True,
        descriptions=args.descriptions,
        way=args.way,
        shot=1,
        queries=1,
        batch=1,
        steps=args.steps,
        encoder_learning_rate=args.rate,
        precision=args.precision,
        val=relations.held_out,
        val_every=interval,
        val_episodes=args.episodes,
        keep="best",
        out=args.out,
        save_every=interval,
        resume=True,
        device=args.device,
    )


def main() -> None:
    args = parse()
    relations = data.read_relations(tuple(args.train), args.test)
    started = time.perf_counter()
    checkpoint = tuned(relations, args)
    print(f"Training took {(time.perf_counter() - started) / 60:.1f} minutes, with its validation.")
    for entry in checkpoint.training["history"]:
        print(f"After {entry['step']} steps, the held-out relations were at {entry['val_accuracy']:.1%}.", flush=True)

    settings: list[tuple[str, list[Any], dict[str, Any]]] = [
        ("with descriptions", relations.reported, {"descriptions": args.descriptions}),
        ("without", relations.reported, {}),
        ("15% none of the above", relations.reported, {"descriptions": args.descriptions, "na_rate": 0.15}),
        ("50% none of the above", relations.reported, {"descriptions": args.descriptions, "na_rate": 0.5}),
    ]
    if args.other_domain is not None:
        settings.append((args.other_domain.name, read_examples(args.other_domain), {}))
    table = [["5-way", "1 shot, %", "5 shots, %"]]
    with checkpoint.model.encoder.remembering():
        for name, examples, options in settings:
            reports = [evaluate(examples, checkpoint, shot=shot, episodes=args.episodes, **options) for shot in (1, 5)]
            table.append([name, *(f"{100 * report.accuracy:.1f} ± {100 * report.ci95:.1f}" for report in reports)])
    print(*aligned(table, 1), sep="\n")


if __name__ == "__main__":
    main()
