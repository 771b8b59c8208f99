"""The transductive heads in batched PyTorch, written for speed alone: no masks, and easyfsl's settings built in.

Each takes the rows (B, Q + N · K, D) of B episodes, queries first, and may overwrite them. It gives scores (B, N, Q),
since a softmax over a few classes is slow when they are the last dimension.
"""

import torch
from torch import Tensor
from torch.nn import functional


def _shots(rows: Tensor, N: int, K: int) -> Tensor:
    return rows[:, -N * K :].unflatten(1, (N, K))


def _labels(N: int, K: int) -> Tensor:
    """One-hot, (N, N · K)."""
    return torch.eye(N).repeat_interleave(K, 1)


def _rectified(rows: Tensor, N: int, K: int) -> Tensor:
    """BD-CSPN's prototypes."""
    Q = rows.shape[1] - N * K
    means = _shots(rows, N, K).mean(2)
    members = rows.clone()
    members[:, :Q] += (means.mean(1) - rows[:, :Q].mean(1)).unsqueeze(1)
    cosines = (functional.normalize(means, dim=-1) @ members.mT).div_(members.norm(dim=-1).unsqueeze(1))
    is_nearest = cosines[..., :Q] == cosines[..., :Q].amax(1, keepdim=True)
    weights = cosines.exp_()
    weights[..., :Q] *= is_nearest
    weights[..., Q:] *= _labels(N, K)
    return weights.div_(weights.sum(-1, keepdim=True)) @ members


def bd_cspn(rows: Tensor, N: int, K: int) -> Tensor:
    """Without the queries' lengths, which do not change their answers."""
    return functional.normalize(_rectified(rows, N, K), dim=-1) @ rows[:, : -N * K].mT


def laplacian_shot(rows: Tensor, N: int, K: int, steps: int) -> Tensor:
    query, prototypes = rows[:, : -N * K], _rectified(rows, N, K)
    own = torch.baddbmm(prototypes.square().sum(-1, keepdim=True), prototypes, query.mT, beta=-1, alpha=2)
    gram = query @ query.mT
    nearest = (gram.diagonal(0, 1, 2).unsqueeze(1) - 2 * gram).topk(3, largest=False).indices[..., 1:]
    affinities = gram.zero_().scatter_(-1, nearest, 0.7).mT
    scores = own
    for _ in range(steps):
        scores = torch.baddbmm(own, scores.softmax(1), affinities)
    return scores


def pt_map(rows: Tensor, N: int, K: int, steps: int) -> Tensor:
    """On the Gram matrix. Each step's Sinkhorn iteration starts from the factors of the step before."""
    B, Q = len(rows), rows.shape[1] - N * K
    rows.add_(1e-6).sqrt_()
    gram = rows @ rows.mT
    mixtures = torch.cat([torch.zeros(N, Q), _labels(N, K) / K], 1).repeat(B, 1, 1)
    labels, weight = _labels(N, K), 0.2 / (K + Q / N)
    factors = torch.ones(B, N, 1)
    for _ in range(steps + 1):
        products = mixtures @ gram
        squares = (products * mixtures).sum(-1, keepdim=True)
        odds = (20 * products[..., :Q] - 10 * squares).softmax(1).clamp_(min=1e-13)
        for _ in range(1000):
            inverses = (factors * odds).sum(1, keepdim=True).reciprocal_()
            previous, factors = factors, (Q / N) / (odds * inverses).sum(-1, keepdim=True)
            if (factors / previous).sub_(1).abs_().max() < 1e-6:
                break
        plan = odds.mul_(factors).mul_(inverses)
        mixtures.mul_(0.8)
        mixtures[..., :Q].add_(plan, alpha=weight)
        mixtures[..., Q:].add_(labels, alpha=weight)
    return plan


def tim(rows: Tensor, N: int, K: int, steps: int) -> Tensor:
    """With the gradient written out, and fused Adam."""
    Q = rows.shape[1] - N * K
    prototypes, labels = _shots(rows, N, K).mean(2), _labels(N, K)
    rows.div_(rows.norm(dim=-1, keepdim=True))
    columns = rows.mT.contiguous()
    optimizer = torch.optim.Adam([prototypes], 1e-4, fused=True)
    for _ in range(steps):
        factors = 10 / prototypes.norm(dim=-1, keepdim=True)
        scores = (prototypes @ columns).mul_(factors)
        logs = scores.log_softmax(1)
        slopes = logs.exp()
        of_queries = slopes[..., :Q]
        by_entropy = torch.add(of_queries.mean(-1, keepdim=True).log_(), logs[..., :Q], alpha=-0.1)
        of_queries.mul_(by_entropy.sub_((of_queries * by_entropy).sum(1, keepdim=True))).div_(Q)
        slopes[..., Q:].sub_(labels).div_(N * K)
        along = (slopes * scores).sum(-1, keepdim=True).mul_(factors.square() / -100)
        prototypes.grad = (slopes.mul_(factors) @ rows).addcmul_(along, prototypes)
        optimizer.step()
    return functional.normalize(prototypes, dim=-1) @ columns[..., :Q]
