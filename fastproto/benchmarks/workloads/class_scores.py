"""`class_scores` as DN4, NNShot, Tip-Adapter and a soft nearest-neighbour classifier use it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

import fastproto
from fastproto.benchmarks.workload import Function, Workload, shapes, uneven_labels
from fastproto.devices import chunk_size

DESCRIPTORS = 441  # of one image in DN4
NEIGHBOURS = 3
TAGS = 13  # NNShot's classes
BETA = 5.5  # Tip-Adapter's sharpness
SCORES_A_CHUNK = 1 << 21  # on a CPU


def in_chunks(form: Callable[[Tensor], Tensor], query: Tensor, shots: int) -> Tensor:
    """A few queries at a time, so that their scores stay in the cache."""
    return torch.cat([form(part) for part in query.split(max(256, chunk_size(SCORES_A_CHUNK, query.device) // shots))])


def dn4_published(query: Tensor, support: Tensor) -> Tensor:
    """A loop over the images and the classes."""
    images = []
    for image in query.split(DESCRIPTORS):
        unit = normalize(image, dim=-1)
        best = [(unit @ normalize(shots, dim=-1).T).topk(NEIGHBOURS).values.sum(-1) for shots in support]
        images.append(torch.stack(best, -1))
    return torch.cat(images)


def dn4_chunks(query: Tensor, support: Tensor) -> Tensor:
    shots = normalize(support, dim=-1).flatten(0, 1).T

    def best(part: Tensor) -> Tensor:
        return (part @ shots).unflatten(1, support.shape[:2]).topk(NEIGHBOURS, sorted=False).values.sum(-1)

    return in_chunks(best, normalize(query, dim=-1), shots.shape[1])


def dn4_winners(query: Tensor, support: Tensor) -> Tensor:
    """Finds the winners without autograd and scores them again, so that backward has no large product."""
    N, K, _ = support.shape
    shots = normalize(support, dim=-1).flatten(0, 1)
    firsts = K * torch.arange(N, device=query.device).unsqueeze(-1)

    def winners(part: Tensor) -> Tensor:
        return (part @ shots.detach().T).unflatten(1, (N, K)).topk(NEIGHBOURS, sorted=False).indices + firsts

    unit = normalize(query, dim=-1)
    rows = in_chunks(winners, unit.detach(), N * K).view(-1, NEIGHBOURS)
    return (torch.nn.functional.embedding_bag(rows, shots, mode="sum").view(len(query), N, -1) * unit[:, None]).sum(-1)


def dn4_is_decided(query: Tensor, support: Tensor) -> Tensor:
    shots = normalize(support, dim=-1).flatten(0, 1).T

    def gaps(part: Tensor) -> Tensor:
        return (part @ shots).unflatten(1, support.shape[:2]).topk(NEIGHBOURS + 1).values.diff()[..., -1]

    return in_chunks(gaps, normalize(query, dim=-1), shots.shape[1]) < -1e-4


def nnshot_published(query: Tensor, support: Tensor, labels: Tensor) -> Tensor:
    """All distances, and then a masked maximum for each tag."""
    scores = -torch.cdist(query, support).square()
    return torch.stack([scores.masked_fill(labels != tag, -torch.inf).max(1).values for tag in range(TAGS)], 1)


def _by_tag(support: Tensor, labels: Tensor) -> tuple[Tensor, list[int]]:
    return support[labels.argsort(stable=True)], labels.bincount(minlength=TAGS).tolist()


def nnshot_chunks(query: Tensor, support: Tensor, labels: Tensor) -> Tensor:
    """The shots are sorted by tag, and each query's own norm is added after the minimum."""
    shots, counts = _by_tag(support, labels)
    norms = shots.square().sum(1)

    def nearest(part: Tensor) -> Tensor:
        shifted = torch.addmm(norms, part, shots.T, alpha=-2)
        return torch.stack([tag.amin(1) for tag in shifted.split(counts, 1)], 1)

    return -(in_chunks(nearest, query, len(shots)) + query.square().sum(1, keepdim=True))


def nnshot_winners(query: Tensor, support: Tensor, labels: Tensor) -> Tensor:
    """As `dn4_winners`."""
    shots, counts = _by_tag(support, labels)
    fixed = shots.detach()
    norms = fixed.square().sum(1)
    firsts = torch.tensor([0, *counts[:-1]], device=query.device).cumsum(0)

    def scores(part: Tensor) -> Tensor:
        shifted = torch.addmm(norms, part.detach(), fixed.T, alpha=-2)
        rows = torch.stack([tag.min(1).indices for tag in shifted.split(counts, 1)], 1) + firsts
        return -(shots.index_select(0, rows.flatten()).view(len(part), TAGS, -1) - part[:, None]).square().sum(-1)

    return in_chunks(scores, query, len(shots))


def nnshot_is_decided(query: Tensor, support: Tensor, labels: Tensor) -> Tensor:
    shots, counts = _by_tag(support, labels)
    two_best = [tag.topk(2, largest=False).values for tag in torch.cdist(query, shots).split(counts, 1)]
    return torch.stack([best[:, 1] > 1.0001 * best[:, 0] for best in two_best], 1)


def tip_published(query: Tensor, support: Tensor) -> Tensor:
    """The exponentials are summed by a second product, with the one-hot labels."""
    N, K, _ = support.shape
    one_hot = torch.eye(N, dtype=query.dtype, device=query.device).repeat_interleave(K, 0)
    return ((BETA * (query @ support.flatten(0, 1).T) - BETA).exp() @ one_hot).log() + BETA


def tip_chunks(query: Tensor, support: Tensor) -> Tensor:
    """With the shots ordered by their place in the class, the sum runs over whole rows. Unit vectors need no shift."""
    N, K, D = support.shape
    shots = (BETA * support).transpose(0, 1).reshape(-1, D).T
    return in_chunks(lambda part: (part @ shots).exp_().view(-1, K, N).sum(1).log(), query, N * K)


def soft_nearest(query: Tensor, support: Tensor) -> Tensor:
    shots = support.flatten(0, 1)
    distances = query.square().sum(-1, keepdim=True) - 2 * query @ shots.T + shots.square().sum(-1)
    return distances.neg().unflatten(1, support.shape[:2]).logsumexp(-1)


def _flops(query: Tensor, support: Tensor, *_: Tensor) -> float:
    return 2 * len(query) * support.numel()


def _fused(**options: object) -> Function:
    return functools.partial(fastproto.class_scores, **options)  # type: ignore[arg-type]


def _padded(Q: int, N: int, K: int, D: int) -> list[Tensor]:
    return [normalize(torch.randn(Q, D), dim=-1), normalize(torch.randn(N, K, D), dim=-1)]


def _episodes(large: dict[str, int]) -> dict[str, dict[str, int]]:
    return shapes({"Q": 25, "N": 5, "K": 5, "D": 230}, {"Q": 100, "N": 20, "K": 5, "D": 230}, large)


WORKLOADS = [
    Workload(
        "class_scores",
        _episodes({"Q": 75 * DESCRIPTORS, "N": 5, "K": 5 * DESCRIPTORS, "D": 64}),
        _padded,
        _fused(metric="cosine", reduce="topk", k=NEIGHBOURS),
        dn4_published,
        (dn4_winners, dn4_chunks),
        (),
        flops=_flops,
        with_products=(dn4_winners,),
        is_decided=dn4_is_decided,
    ),
    Workload(
        "nnshot",
        shapes(*({"Q": Q, "S": S, "D": D} for Q, S, D in [(50, 200, 230), (400, 1000, 230), (4000, 6000, 768)])),
        lambda Q, S, D: [torch.randn(Q, D), torch.randn(S, D), uneven_labels(S, TAGS)],
        _fused(classes=TAGS, metric="sqdist"),
        nnshot_published,
        (nnshot_winners, nnshot_chunks),
        (nnshot_published,),
        flops=_flops,
        with_products=(nnshot_chunks,),
        is_decided=nnshot_is_decided,
    ),
    Workload(
        "tip_adapter",
        _episodes({"Q": 10_000, "N": 1000, "K": 16, "D": 1024}),
        _padded,
        _fused(reduce="logsumexp", scale=BETA),
        tip_published,
        (tip_chunks,),
        (tip_chunks,),
        flops=_flops,
        with_products=(tip_chunks,),
    ),
]
SOFT_NEAREST = Workload(
    "soft_nearest",
    _episodes({"Q": 1000, "N": 200, "K": 10, "D": 384}),
    _padded,
    _fused(metric="sqdist", reduce="logsumexp"),
    soft_nearest,
    (),
    (soft_nearest,),
    flops=_flops,
    exact=soft_nearest,
)
