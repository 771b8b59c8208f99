"""The accuracy of the heads from the literature on MiniLM's vectors of BANKING77, in 5-way episodes."""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.classes.real import Sets
from fastproto.data.markdown import aligned
from fastproto.episodes import Report, evaluate
from fastproto.models import HEADS

PROTOCOLS: dict[str, dict[str, Any]] = {
    "1 shot": {"shot": 1},
    "5 shots": {"shot": 5},
    "1 shot, Dirichlet": {"shot": 1, "dirichlet": 2.0},
    "5 shots, Dirichlet": {"shot": 5, "dirichlet": 2.0},
}
LOPSIDED = {"shot": 1, "dirichlet": 0.2}  # one class has most of the queries
# The values that are tried in place of each default, one at a time.
ALTERNATIVES: dict[str, dict[str, list[Any]]] = {
    "proto": {},
    "cosine": {},
    "logistic": {"ridge": [0.003, 0.3]},
    "mahalanobis": {"ridge": [0.003, 0.3]},
    "bd-cspn": {"sharpness": [0, 5], "shift": [True], "centre": [True]},
    "laplacian-shot": {"neighbours": [2, 5], "weight": [0.3, 1.5], "scale": [2, 8], "shift": [True], "centre": [True]},
    "pt-map": {"steps": [10, 30], "scale": [5, 20], "sinkhorn_steps": [3, 100], "centre": [False]},
    "tim": {"rate": [3e-4, 3e-3], "conditional_weight": [0.5], "alpha": [2, 5], "scale": [20], "centre": [True]},
}
Rows = Iterator[list[str]]


def _reports(examples: Any, name: str, settings: dict[str, Any], episodes: int, *more: dict[str, Any]) -> list[Report]:
    head = HEADS[name](**settings)
    run = functools.partial(evaluate, examples, model=head, way=5, queries=15, episodes=episodes, progress=False)
    return [run(**protocol) for protocol in [*PROTOCOLS.values(), *more]]


def _spelled(name: str, settings: dict[str, Any]) -> str:
    return f"`{name}`" + "".join(f", `{key}={value}`" for key, value in settings.items())


def alternatives(examples: Any, episodes: int = 300) -> Rows:
    """For rows that are not the test rows."""
    yield ["head", *PROTOCOLS, "their mean", "1 shot, Dirichlet 0.2"]
    for name, values in ALTERNATIVES.items():
        for settings in [{}, *({key: value} for key in values for value in values[key])]:
            *found, lopsided = (100 * x.accuracy for x in _reports(examples, name, settings, episodes, LOPSIDED))
            yield [_spelled(name, settings), *(f"{x:.1f}" for x in [*found, sum(found) / len(found), lopsided])]


def defaults(examples: Any, episodes: int = 2000) -> Rows:
    yield ["head", *PROTOCOLS]
    for name, settings in [*((name, {}) for name in ALTERNATIVES), ("tim", {"alpha": 2})]:
        reports = _reports(examples, name, settings, episodes)
        yield [_spelled(name, settings), *(f"{100 * x.accuracy:.1f} ± {100 * x.ci95:.1f}" for x in reports)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.episodes.heads_accuracy", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="holds the folder banking77")
    sets = Sets(parser.parse_args().data)
    for file, table in [("train", alternatives), ("test", defaults)]:
        print(*aligned(list(table(sets(f"banking77/{file}.csv"))), 1), sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
