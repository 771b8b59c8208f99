"""Trains and tests one run, or does what is left of that."""

import argparse
import dataclasses
import json
from typing import Any

from bench.fewrel.data import read_relations, read_word_vectors
from bench.fewrel.runs import Run
from fastproto.data.writing import replacing
from fastproto.episodes import Checkpoint, evaluate, train


def trained(run: Run, args: argparse.Namespace, steps: int | None) -> Checkpoint:
    relations = read_relations(tuple(args.train), args.test)
    return train(
        relations.training,
        run.model,
        val=relations.held_out,
        val_episodes=min(500, args.episodes),
        keep="best",
        vectors=read_word_vectors(args.vectors),
        out=args.out / run.name,
        resume=True,
        device=args.device,
        **run.training(steps),
    )


def complete(run: Run, args: argparse.Namespace) -> dict[str, Any]:
    checkpoint = trained(run, args, None if args.full else args.steps)
    reported = read_relations(tuple(args.train), args.test).reported
    reports = {}
    for way in run.ways:
        setting = run.testing(way, args.episodes, args.full)
        path = args.out / run.name / f"{args.test.stem}-{way}way-{setting['episodes']}.json"
        if not path.exists():
            report = evaluate(reported, checkpoint, **setting)
            with replacing(path, "w") as file:
                json.dump(dataclasses.asdict(report), file)
        reports[way] = json.loads(path.read_text())
    return {"training": checkpoint.training, "reports": reports}
