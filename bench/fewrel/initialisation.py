"""Trains MLMAN from our initialisation and from its authors', and compares the two on the same episodes.

Each run gets one core and the same processor time. Both see the same sequence of 20-way 5-shot episodes, with one query
a class, and the learning rate never falls.
"""

import argparse
import multiprocessing
import signal
from contextlib import suppress

import torch
from torch import nn
from torch.optim.lr_scheduler import ConstantLR

from bench.fewrel import data
from fastproto.episodes import Checkpoint, compare, train
from fastproto.models import MLMAN

INITIALISATIONS = ("ours", "authors")
MORE_STEPS_THAN_FIT = 10**7


@torch.no_grad()
def initialise_as_published(model: MLMAN) -> None:
    """The linear layers and the LSTM's forward direction start from Glorot's, and all else from PyTorch's defaults."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Embedding | nn.Conv1d | nn.LSTM) and name != "encoder.words":
            layer.reset_parameters()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            layer.bias.zero_()
    for source in ("ih", "hh"):
        for gate in model.lstm.get_parameter(f"weight_{source}_l0").chunk(4):
            nn.init.xavier_uniform_(gate)
        _, forget_gate, _, _ = model.lstm.get_parameter(f"bias_{source}_l0").zero_().chunk(4)
        forget_gate.fill_(1)


def interrupt_after(processor_minutes: float) -> None:
    """`train` saves its run when it is interrupted."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPROF, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.setitimer(signal.ITIMER_PROF, 60 * processor_minutes)


def train_from(initialisation: str, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    relations = data.read_relations(tuple(args.train), args.test)
    words = data.read_word_vectors(args.vectors)
    model = MLMAN(words.vocabulary, word_dim=words.vectors.shape[1])
    model.get_parameter("encoder.words.weight").copy_(words.vectors)
    if initialisation == "authors":
        initialise_as_published(model)
    interrupt_after(args.minutes)
    with suppress(KeyboardInterrupt):
        train(
            relations.training,
            model,
            way=20,
            queries=1,
            steps=MORE_STEPS_THAN_FIT,
            schedule=lambda optimizer, _: ConstantLR(optimizer, factor=1.0),
            val=relations.held_out,
            val_every=250,
            val_episodes=min(300, args.episodes),
            out=args.out / initialisation,
            save_every=250,
            device=args.device,
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.fewrel.initialisation", description=__doc__)
    data.add_flags(parser, "runs/fewrel-initialisation")
    parser.add_argument("--minutes", type=float, default=90, metavar="M", help="processor minutes a run (90)")
    parser.add_argument("--episodes", type=int, default=2000, metavar="N", help="test episodes (2000)")
    args = parser.parse_args()

    with multiprocessing.get_context("spawn").Pool(len(INITIALISATIONS)) as pool:
        pool.starmap(train_from, [(name, args) for name in INITIALISATIONS], chunksize=1)
    runs = {name: [Checkpoint.load(args.out / name)] for name in INITIALISATIONS}
    for name, (checkpoint,) in runs.items():
        print(f"{name}: {checkpoint.training['steps_done']:,} steps")
    relations = data.read_relations(tuple(args.train), args.test)
    for title, examples in (
        ("Held-out training relations", relations.held_out),
        ("Test relations", relations.reported),
    ):
        print(f"\n{title}\n{compare(examples, runs, way=5, shot=5, queries=1, episodes=args.episodes)}", flush=True)


if __name__ == "__main__":
    main()
