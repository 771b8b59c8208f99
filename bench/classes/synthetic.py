"""On random vectors: `nearest_prototypes` beside its peers, and each head's cost as the classes grow."""

import functools
import importlib.util
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from bench.classes.measuring import megabytes
from fastproto import nearest_prototypes
from fastproto.benchmarks.contest import best_seconds
from fastproto.benchmarks.machine import peak_bytes
from fastproto.benchmarks.products import onednn_product, products_of
from fastproto.benchmarks.table import number
from fastproto.models import HAPNHead, HATTHead, PreparedClasses, ProtoHead, SubspaceHead

D = 384
K = 5


def chunked(query: Tensor, prototypes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`mm` and `topk`, on blocks of queries and prototypes that are small enough to stay in the cache."""
    norms = prototypes.square().sum(1)
    found = []
    for part in query.split(512):
        starts = range(0, len(prototypes), 8192)
        best = [
            torch.addmm(norms[i : i + 8192], part, prototypes[i : i + 8192].T, alpha=-2).topk(k, largest=False)
            for i in starts
        ]
        values, places = torch.cat([x.values for x in best], 1).topk(k, largest=False)
        indices = torch.cat([x.indices + i for x, i in zip(best, starts, strict=True)], 1).gather(1, places)
        found.append((values + part.square().sum(1, keepdim=True), indices))
    return torch.cat([x for x, _ in found]), torch.cat([x for _, x in found])


def search(visits: int, Q: int = 4000, N: int = 100_000, k: int = 5) -> Iterator[list[str]]:
    query = torch.randn(Q, D)
    prototypes = torch.randn(N, D)
    calls: dict[str, Callable[[], Any]] = {
        "nearest_prototypes": lambda: nearest_prototypes(query, prototypes, k),
        "chunked mm + topk": lambda: chunked(query, prototypes, k),
        "the same with oneDNN": lambda: products_of("onednn")(chunked)(query, prototypes, k),
        "the same with NumPy": lambda: products_of("numpy")(chunked)(query, prototypes, k),
    }
    if importlib.util.find_spec("faiss"):
        import faiss

        faiss.omp_set_num_threads(torch.get_num_threads())
        index = faiss.IndexFlatL2(D)
        index.add(prototypes.numpy())
        calls[f"FAISS {faiss.__version__} flat index"] = lambda: index.search(query.numpy(), k)
    found: dict[str, Any] = {}
    memory = {name: peak_bytes(lambda n=name: found.update({n: calls[n]()[1]}), "cpu") for name in calls}  # type: ignore[misc]
    seconds = best_seconds(calls, visits)
    yield [f"top-{k} of {N:,} for {Q:,} queries", "s", "× ours", "extra MB", "same indices"]
    for name in calls:
        same = (torch.as_tensor(found[name]) == found["nearest_prototypes"]).double().mean()
        ratio = seconds[name] / seconds["nearest_prototypes"]
        yield [name, number(seconds[name]), f"{ratio:.2f}", megabytes(memory[name]), f"{same:.3%}"]


@torch.no_grad()
def one_query(visits: int, N: int = 100_000, k: int = 5) -> Iterator[list[str]]:
    """The baseline, too, has done all that depends on the prototypes alone."""
    query = torch.randn(1, D)
    prototypes = torch.randn(N, D)
    classes = ProtoHead().prepare(prototypes.unsqueeze(1))
    norms = prototypes.square().sum(1)
    calls: dict[str, Callable[[], Any]] = {
        "a prepared ProtoHead": lambda: classes.topk(query, k),
        "mv + topk": lambda: torch.addmv(norms, prototypes, query[0], alpha=-2).topk(k, largest=False),
        "oneDNN + topk": lambda: norms.sub(onednn_product(query, prototypes.T), alpha=2).topk(k, largest=False),
        "nearest_prototypes": lambda: nearest_prototypes(query, prototypes, k),
    }
    seconds = best_seconds(calls, 15 * visits)
    yield [f"top-{k} of {N:,} for one query", "ms", "× ours"]
    for name in calls:
        yield [name, number(seconds[name] * 1e3), f"{seconds[name] / seconds['a prepared ProtoHead']:.2f}"]


def clusters(N: int, Q: int) -> tuple[Tensor, Tensor, Tensor]:
    """Unit vectors, each its class's direction plus twice as much noise."""
    centres = torch.randn(N, 1, D)
    labels = torch.randint(N, (Q,))
    support = torch.randn(N, K, D).mul_(2).add_(centres)
    return normalize(support, dim=-1), normalize(centres[labels, 0] + 2 * torch.randn(Q, D), dim=-1), labels


@torch.no_grad()
def growth(visits: int, sizes: tuple[int, ...] = (1000, 10_000, 100_000), Q: int = 1000) -> Iterator[list[str]]:
    yield ["head", "classes", "accuracy, %", "prepare s", f"top-1 of {Q:,} s", "× the row above", "extra MB"]
    data = {N: clusters(N, Q) for N in sizes}
    for head in (ProtoHead(), SubspaceHead(), HATTHead(D, K).eval(), HAPNHead(D, K).eval()):
        prepared: dict[int, PreparedClasses] = {}

        def prepare(N: int, head: Any = head, prepared: Any = prepared) -> None:
            prepared[N] = head.prepare(data[N][0])
            prepared[N].topk(data[N][1][:64])  # builds the bound

        preparing = best_seconds({N: functools.partial(prepare, N) for N in sizes}, 1)
        calls: dict[int, Callable[[], Any]] = {N: functools.partial(prepared[N].topk, data[N][1]) for N in sizes}
        # A short call alone would catch a busy machine's quiet moments, which a long one cannot.
        repeats = {N: min(10, max(sizes) // N) for N in sizes}
        runs = {N: functools.partial(timeit.timeit, calls[N], number=repeats[N]) for N in sizes}
        seconds = {N: total / repeats[N] for N, total in best_seconds(runs, visits).items()}
        for before, N in zip((None, *sizes), sizes, strict=False):
            found: list[Tensor] = []
            memory = peak_bytes(lambda found=found, call=calls[N]: found.extend(call()), "cpu")  # type: ignore[misc]
            yield [
                type(head).__name__,
                f"{N:,}",
                f"{100 * (found[1][:, 0] == data[N][2]).double().mean():.1f}",
                number(preparing[N]),
                number(seconds[N]),
                "" if before is None else f"{seconds[N] / seconds[before]:.1f}",
                megabytes(memory),
            ]
