"""The ridge head's regression, over the shots and the pool together.

The shots alone first guess the class of each pool row. Those guesses are the pool's targets in a second regression,
which trusts them less than it does labels. Each fold guesses again without its held-out examples, so that their
labels cannot reach them by way of the pool. All of this runs on the CPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastproto.models.batches import first_tensor, split_batch
from fastproto.models.model import Encoded
from fastproto.models.search.topk import best_of
from fastproto.ops.nearest_prototypes import nearest_prototypes
from fastproto.ops.segment_pool import segment_pool
from fastproto.scoring.folds import Fold
from fastproto.scoring.held_out import HeldOut, Shots, joined, score_all_classes
from fastproto.scoring.ridge_folds import ScoredAlready

MOST_CELLS = 4096  # the regression's cost is cubic
_CLUSTERING_ROUNDS = 2
_SHARPNESS = 3.0
_RIDGE_OF_SHOTS = 0.1
_RIDGE_OF_POOL = 0.3
_BALANCE = 0.4  # as in `RidgeHead`
_GUESS_SCALE = 30.0  # of the logits, before their softmax
_NEIGHBOURS = 8
_NEIGHBOURS_SHARE = 0.4  # of a row's guess
_FAMILIAR = 0.15  # the quantile of the shots' own best logits, below which a row's target fades
_SPURIOUS_VARIANCE = 0.2  # that wrong guesses alone give to the logarithms of the classes' totals
_EVENING_ROUNDS = 20
_QUERIES_AT_ONCE = 1024


class Solution(NamedTuple):
    basis: Tensor  # (S + P, D), the shots and the cells at unit length
    coefficients: Tensor  # (S + P, N)


class PooledSupport(ScoredAlready):
    """Answers each query by itself, from a solution."""

    def __init__(self, solution: Solution, device: torch.device) -> None:
        self.basis, self.coefficients = (x.to(device) for x in solution)
        super().__init__(self.coefficients)
        self.size = len(self.basis)

    def logits(self, query: Encoded) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            return _kernel(_unit(first_tensor(query)), self.basis) @ self.coefficients

    def topk(self, query: Encoded, k: int) -> tuple[Tensor, Tensor]:
        found = [best_of(self.logits(some), k) for some in split_batch(query, _QUERIES_AT_ONCE)]
        logits, classes = map(torch.cat, zip(*found, strict=True))
        return logits, classes


class PoolRegression:
    """Does once what no label bears on: the pool's cells, their neighbours, and their part of the factorisation."""

    @torch.autocast("cpu", enabled=False)
    def __init__(self, shots: Shots, pool: Tensor) -> None:
        self.shots = shots
        self.class_count = int(shots.classes.max()) + 1
        self.vectors = _unit(first_tensor(shots.encoded).cpu())
        self.cells = _cells_of(_unit(pool))
        _, nearest = nearest_prototypes(self.cells, self.cells, min(1 + _NEIGHBOURS, len(self.cells)))
        self.neighbours = nearest[:, 1:] if len(self.cells) > 1 else nearest
        self.among_shots = _kernel(self.vectors, self.vectors)
        self.across = _kernel(self.cells, self.vectors)
        self.root = _root(_kernel(self.cells, self.cells), _RIDGE_OF_POOL)
        self.bridge = torch.linalg.solve_triangular(self.root, self.across, upper=False)
        self.given_pool = self.among_shots - self.bridge.T @ self.bridge  # the Schur complement

    @torch.autocast("cpu", enabled=False)
    def solution(self, fold: Fold | None = None) -> Solution:
        """From all shots, or from those that a fold keeps."""
        kept = torch.arange(len(self.vectors)) if fold is None else self._kept_by(fold)
        of_shots, half_solved = self._solve(kept)
        of_cells = torch.linalg.solve_triangular(self.root.T, half_solved - self.bridge[:, kept] @ of_shots, upper=True)
        return Solution(torch.cat([self.vectors[kept], self.cells]), torch.cat([of_shots, of_cells]).contiguous())

    @torch.autocast("cpu", enabled=False)
    def held_out(self, splits: Sequence[Fold]) -> HeldOut | None:
        def score(fold: Fold) -> HeldOut:
            kept, asked = self._kept_by(fold), fold.held_out
            of_shots, half_solved = self._solve(kept)
            logits = self.bridge[:, asked].T @ half_solved + self.given_pool[asked][:, kept] @ of_shots
            return score_all_classes(ScoredAlready(logits), (logits,), self.shots.classes[asked])

        return joined(map(score, splits))

    def _kept_by(self, fold: Fold) -> Tensor:
        return torch.cat([fold.kept, torch.arange(self.shots.example_count, len(self.vectors))])

    def _solve(self, kept: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients of these shots, and the cells' targets divided by the cells' factor."""
        indicators = functional.one_hot(self.shots.classes[kept], self.class_count).float()
        guesses = self._guesses(kept, indicators)
        balance = _balance(indicators.sum(0) + guesses.sum(0))
        half_solved = torch.linalg.solve_triangular(self.root, guesses * balance, upper=False)
        residuals = indicators * balance - self.bridge[:, kept].T @ half_solved
        return torch.cholesky_solve(residuals, _root(self.given_pool[kept][:, kept], _RIDGE_OF_SHOTS)), half_solved

    def _guesses(self, kept: Tensor, indicators: Tensor) -> Tensor:
        """(P, N). A row sums to 1 if it is like some class. A stranger's is near 0, and so teaches to reject."""
        inverse = torch.cholesky_inverse(_root(self.among_shots[kept][:, kept], _RIDGE_OF_SHOTS))
        targets = indicators * _balance(indicators.sum(0))
        coefficients = inverse @ targets
        left_out = targets - coefficients / inverse.diagonal().unsqueeze(1)
        logits = self.across[:, kept] @ coefficients
        familiar = left_out.amax(1).quantile(_FAMILIAR).clamp(min=1e-6)
        weights = (logits.amax(1) / familiar).clamp(0, 1).square()

        guesses = _evened((_GUESS_SCALE * logits).softmax(1), weights)
        shares = functional.normalize(1 / torch.arange(1, self.neighbours.shape[1] + 1), p=1, dim=0)
        of_neighbours = sum(share * guesses[rows] for share, rows in zip(shares, self.neighbours.T, strict=True))
        guesses = (1 - _NEIGHBOURS_SHARE) * guesses + _NEIGHBOURS_SHARE * of_neighbours
        return _without_tiny(guesses * weights.unsqueeze(1))


def _cells_of(pool: Tensor) -> Tensor:
    """The rows themselves, or for a large pool the centres of its k-means clusters. Its order is as good as random."""
    cells = pool[:MOST_CELLS]
    for _ in range(_CLUSTERING_ROUNDS if len(pool) > MOST_CELLS else 0):
        used, members = nearest_prototypes(pool, cells)[1][:, 0].unique(return_inverse=True)
        cells = _unit(segment_pool(pool, members, len(used)))
    return cells


def _evened(guesses: Tensor, weights: Tensor) -> Tensor:
    """Moves the classes' totals towards equal, by as much as wrong guesses can explain of their differences.

    So an even pool corrects a class that draws too many rows, and a very uneven one is left almost as it is.
    """
    guesses = guesses.clamp(min=1e-15)
    totals = weights @ guesses + 1
    variance = max(float(totals.log().var(correction=0)), _SPURIOUS_VARIANCE)
    wanted = functional.normalize(totals ** (1 - _SPURIOUS_VARIANCE / variance), p=1, dim=0) * totals.sum()
    factors = torch.ones_like(totals)
    for _ in range(_EVENING_ROUNDS):
        factors *= wanted / (factors * ((weights / (guesses @ factors)) @ guesses) + 1)
    return _without_tiny(functional.normalize(guesses * factors, p=1, dim=1))


def _without_tiny(x: Tensor) -> Tensor:
    """Products with denormal numbers are many times slower."""
    return x.masked_fill(x < 1e-9, 0)


def _balance(totals: Tensor) -> Tensor:
    logarithms = totals.clamp(min=1).log()
    return (_BALANCE * (logarithms.mean() - logarithms)).exp()


def _root(system: Tensor, ridge: float) -> Tensor:
    """It adds the ridge in place."""
    system.diagonal().add_(ridge)
    return torch.linalg.cholesky(system)


def _unit(x: Tensor) -> Tensor:
    return functional.normalize(x.float(), dim=-1)


def _kernel(a: Tensor, b: Tensor) -> Tensor:
    return (a @ b.T).sub_(1).mul_(_SHARPNESS).exp_()
