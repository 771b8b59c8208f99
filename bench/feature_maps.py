"""Times the `frn` and `deep-emd` heads beside their published forms, on the CPU.

Those forms are written here from the papers, with the tensors that the authors' code builds. DeepEMD's loop calls our
solver in place of OpenCV's, which favours it.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fastproto
from fastproto.benchmarks.contest import best_seconds
from fastproto.benchmarks.machine import peak_bytes
from fastproto.benchmarks.table import number
from fastproto.data.markdown import aligned
from fastproto.models import DeepEMDHead, FRNHead

POSITIONS = 25
SECONDS_A_VISIT = 0.3


def published_frn(head: FRNHead, support: Tensor, query: Tensor) -> Tensor:
    """Inverts a D × D matrix for each class, and stores every query's reconstruction by every class."""
    shots, positions = support.flatten(1, 2), query.flatten(0, 1)
    D = shots.shape[-1]
    gram = shots.mT @ shots
    ridge = shots.shape[1] / D * head.alpha.exp() + 1e-6
    rebuilt = positions @ ((gram + ridge * torch.eye(D)).inverse() @ gram) * head.beta.exp()
    return -head.scale * (rebuilt - positions).pow(2).sum(-1).T.unflatten(0, query.shape[:2]).mean(1)


def published_deep_emd(head: DeepEMDHead, support: Tensor, query: Tensor) -> Tensor:
    """Stores a vector for each pair of positions, and solves one problem at a time."""
    maps = support[:, 0]
    rows = (query[:, None] * maps.mean(1, keepdim=True)).sum(-1).relu() + 1.01e-3
    columns = (maps * query.mean(1)[:, None, None]).sum(-1).relu() + 1.01e-3
    query, maps = (x - x.mean(-1, keepdim=True) for x in (query, maps))
    pairs = query[:, None, :, None].repeat(1, len(maps), 1, maps.shape[1], 1)
    costs = 1 - functional.cosine_similarity(pairs, maps[:, None], dim=-1)
    problems = zip(costs.flatten(0, 1), rows.flatten(0, 1), columns.flatten(0, 1), strict=True)
    return head.temperature * (1 - torch.stack([fastproto.emd(*one) for one in problems]).view(costs.shape[:2]))


def rows(features: int, queries: int, visits: int) -> Iterator[list[str]]:
    """`queries` is for each class."""
    work: list[tuple[str, Any, Callable[..., Tensor], int, int, bool]] = [
        ("deep-emd", DeepEMDHead(), published_deep_emd, 5, 1, False),
        ("frn", FRNHead(), published_frn, 10, 5, False),
        ("frn", FRNHead(), published_frn, 10, 5, True),
    ]
    for name, head, published, way, shot, backward in work:
        sizes = [(way, shot), (way * queries,)]
        episode = [(torch.randn(*size, POSITIONS, features).relu() / features**0.5).requires_grad_() for size in sizes]
        forms = head, functools.partial(published, head)
        calls = {i: functools.partial(_run, form, episode, head, backward) for i, form in enumerate(forms)}
        torch.testing.assert_close(calls[0](), calls[1](), rtol=1e-3, atol=1e-4)
        peaks = [peak_bytes(call, "cpu") for call in calls.values()]
        ours, theirs = best_seconds(calls, visits, SECONDS_A_VISIT).values()
        yield [
            name,
            f"{way}-way {shot}-shot",
            "+ backward" if backward else "forward",
            *map(number, (1e3 * ours, 1e3 * theirs, theirs / ours)),
            *("–" if peak is None else f"{peak / 1e6:.0f}" for peak in peaks),
        ]


def _run(form: Callable[..., Tensor], episode: list[Tensor], head: torch.nn.Module, backward: bool) -> Tensor:
    with torch.set_grad_enabled(backward):
        logits = form(*episode)
    if backward:
        torch.autograd.grad(logits, [*episode, *head.parameters()], torch.ones_like(logits))
    return logits.detach()


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.feature_maps", description=__doc__)
    parser.add_argument("--features", type=int, default=640, help="of a position (640)")
    parser.add_argument("--queries", type=int, default=15, help="for each class (15)")
    parser.add_argument("--visits", type=int, default=3, help="turns that each form gets; its best time counts (3)")
    args = parser.parse_args()
    torch.manual_seed(0)
    headings = ["head", "episode", "pass", "fastproto ms", "published ms", "× published", "MB", "published MB"]
    print("\n".join(aligned([headings, *rows(args.features, args.queries, args.visits)], left=3)))


if __name__ == "__main__":
    main()
