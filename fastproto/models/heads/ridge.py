"""A head that needs no training: kernel ridge regression from the shots to their classes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastproto.devices import upload
from fastproto.models.heads.base import Head
from fastproto.models.heads.prepared import PreparedClasses, check_features, kept_shots
from fastproto.models.heads.solutions import solved
from fastproto.ops.core.execute import without_autocast

MOST_SHOTS = 1 << 14  # their kernel matrix then takes 1 GB
_PANEL = 256


class _Fit(NamedTuple):
    vectors: Tensor  # (S, D)
    classes: Tensor  # (S)
    coefficients: Tensor  # (S, N)


class RidgeHead(Head):
    """Regresses each class's indicator on the kernel exp(sharpness · (cosine − 1)), over the shots of all classes.

    A logit is near 1 for a query that is like its class's shots, and near 0 for one that is like none. Preparing S
    shots takes S × S numbers, so there may be at most 16,384.

    Args:
        ridge: is added to the kernel matrix's diagonal.
        balance: a class's targets are scaled by its number of shots to the power −balance, so that a class with few
            shots is not drowned by the others.
    """

    transductive = False
    takes_groups = True
    prepares_groups_together = True
    has_unscaled_logits = True
    ignores_rotation = True
    # Whether `leave_out` keeps its solution for the next `prepare_groups`, which takes it if the rows are the same.
    will_prepare_the_same_rows = False
    _last_fit: _Fit | None = None

    def __init__(self, sharpness: float = 3.0, ridge: float = 0.1, balance: float = 0.4) -> None:
        super().__init__()
        for name, value in [("sharpness", sharpness), ("ridge", ridge)]:
            if not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, got {value!r}")
        if not 0 <= balance <= 1:
            raise ValueError(f"balance must be from 0 to 1, got {balance!r}")
        self.sharpness = sharpness
        self.ridge = ridge
        self.balance = balance

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return self.prepare_groups([(support, support_mask)])[0]

    def prepare_groups(self, groups: Sequence[tuple[Tensor, Tensor | None]]) -> list[PreparedClasses]:
        groups = [self.checked(support, mask) for support, mask in groups]
        kept = [kept_shots(support, mask) for support, mask in groups]
        vectors = torch.cat([support.flatten(-3, -2) for support, _ in groups], -2)
        is_shot = torch.cat([x.flatten(-2) for x in kept], -1)
        counts = torch.cat([x.sum(-1) for x in kept], -1)
        classes = _class_of_each_row(kept)
        # Padding could double the system, and make it eight times the work. A device would be waited for to find it.
        if vectors.dim() == 2 and vectors.is_cpu and not torch.compiler.is_compiling():
            vectors, classes, is_shot = vectors[is_shot], classes[is_shot], is_shot[is_shot]
        shots = _unit(vectors)

        def solve() -> list[Tensor]:
            known, self._last_fit = self._last_fit, None
            if known and known.vectors.equal(vectors) and known.classes.equal(classes):
                return [known.coefficients]
            indicators = _indicators(classes, counts.shape[-1], shots.dtype) * is_shot.unsqueeze(-1)
            return [_solve(self._root(shots, is_shot), indicators)]

        with without_autocast(shots):
            (coefficients,) = solved(f"ridge {self.sharpness} {self.ridge}", shots, 1, solve)
        sizes = [x.shape[-2] for x in kept]
        parts = zip(
            groups, coefficients.split(sizes, -1), self._targets(counts, shots.dtype).split(sizes, -1), strict=True
        )
        return [_Regression(*group, shots, part, targets, self.sharpness) for group, part, targets in parts]

    @torch.no_grad()
    def leave_out(self, vectors: Tensor, classes: Tensor, folds: Sequence[Tensor]) -> list[Tensor]:
        """For each fold, the logits (H, N) that its rows get from all other rows. One factorisation serves them all.

        `vectors` are (S, D). `classes` and the folds' row numbers are on the CPU, and no row is in two folds.

        Let A be the system, Y the indicators and C = A⁻¹ Y. Without the rows H, the regression gives them
        Y_H − ((A⁻¹)_HH)⁻¹ C_H. That block of A⁻¹ needs the factor only from H on, so the folds go last.
        """
        device = vectors.device
        is_in_no_fold = torch.ones_like(classes, dtype=torch.bool).index_fill(0, torch.cat(list(folds)), False)
        order = torch.cat([is_in_no_fold.nonzero().flatten(), *folds])
        counts = classes.bincount()
        shots = _unit(vectors[upload(order, device)])
        indicators = _indicators(upload(classes[order], device), len(counts), shots.dtype)
        logits = []
        start = int(is_in_no_fold.sum())
        with without_autocast(shots):
            root = self._root(shots, None)
            coefficients = _solve(root, indicators)
            for fold in folds:
                rows = slice(start, start + len(fold))
                columns = torch.eye(len(shots) - start, len(fold), dtype=shots.dtype, device=device)
                columns = torch.linalg.solve_triangular(root[start:, start:], columns, upper=False)
                residuals = _solve(torch.linalg.cholesky_ex(columns.mT @ columns).L, coefficients[rows])
                remaining = upload(counts - classes[fold].bincount(minlength=len(counts)), device)
                scaled = (indicators[rows] - residuals) * self._targets(remaining, shots.dtype)
                logits.append(scaled.where(remaining > 0, -math.inf))
                start = rows.stop
        if self.will_prepare_the_same_rows and vectors.is_cpu:
            self._last_fit = _Fit(vectors, classes, coefficients[order.argsort()])
        return logits

    def _root(self, shots: Tensor, is_shot: Tensor | None) -> Tensor:
        """The Cholesky factor of the system.

        A large one is made a panel of columns at a time, so that neither the whole system nor its upper half exists.
        """
        S = shots.shape[-2]
        if S > MOST_SHOTS:
            raise ValueError(
                f"the ridge head takes at most {MOST_SHOTS:,} shots, and here are {S:,}; "
                "use another head, such as whitened-subspace"
            )
        if S <= _PANEL or shots.requires_grad or not shots.is_cpu or shots.dim() > 2:
            return torch.linalg.cholesky_ex(self._columns(shots, is_shot, 0, S)).L
        root = shots.new_zeros(S, S)
        for start in range(0, S, _PANEL):
            stop = min(start + _PANEL, S)
            panel = self._columns(shots, is_shot, start, stop) - root[start:, :start] @ root[start:stop, :start].T
            corner = torch.linalg.cholesky_ex(panel[: stop - start]).L
            root[start:stop, start:stop] = corner
            root[stop:, start:stop] = torch.linalg.solve_triangular(
                corner.T, panel[stop - start :], upper=True, left=False
            )
        return root

    def _columns(self, shots: Tensor, is_shot: Tensor | None, start: int, stop: int) -> Tensor:
        """Some columns of the system, from its diagonal down. Padding is linked to no other row."""
        columns = _kernel(shots[..., start:, :], shots[..., start:stop, :], self.sharpness)
        if is_shot is not None:
            columns = columns * (is_shot[..., start:, None] & is_shot[..., None, start:stop])
        columns.diagonal(0, -2, -1).add_(self.ridge)
        return columns

    def _targets(self, counts: Tensor, dtype: torch.dtype) -> Tensor:
        """What scales each class's indicator, (..., 1, N). A class of the usual size, the geometric mean, gets 1."""
        log_counts = counts.clamp(min=1).to(dtype).log()
        usual = log_counts.sum(-1, keepdim=True) / (counts > 0).sum(-1, keepdim=True).clamp(min=1)
        return (self.balance * (usual - log_counts)).exp().unsqueeze(-2)


def _class_of_each_row(kept: Sequence[Tensor]) -> Tensor:
    """The groups' classes are numbered on from one group to the next."""
    numbers = torch.arange(sum(x.shape[-2] for x in kept), device=kept[0].device).split([x.shape[-2] for x in kept])
    return torch.cat([own.repeat_interleave(x.shape[-1]) for own, x in zip(numbers, kept, strict=True)])


def _solve(root: Tensor, right_side: Tensor) -> Tensor:
    """As `torch.cholesky_solve`, which would first copy the factor."""
    half = torch.linalg.solve_triangular(root, right_side, upper=False)
    return torch.linalg.solve_triangular(root.mT, half, upper=True)


def _indicators(classes: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    return (classes.unsqueeze(-1) == torch.arange(count, device=classes.device)).to(dtype)


def _unit(x: Tensor) -> Tensor:
    return functional.normalize(x.to(torch.promote_types(x.dtype, torch.float32)), dim=-1)


def _kernel(a: Tensor, b: Tensor, sharpness: float) -> Tensor:
    return (a @ b.mT).sub_(1).mul_(sharpness).exp_()


class _Regression(PreparedClasses):
    """Some of the classes. Each has a coefficient for every shot of the whole support set."""

    def __init__(
        self,
        support: Tensor,
        mask: Tensor | None,
        all_shots: Tensor,
        coefficients: Tensor,
        targets: Tensor,
        sharpness: float,
    ) -> None:
        super().__init__(support, mask)
        self.all_shots = all_shots
        self.coefficients = coefficients
        self.targets = targets
        self.sharpness = sharpness
        self.has_shots = self.kept.any(-1).unsqueeze(-2)
        self.numbers_per_pair = 1 + all_shots.shape[-2] // max(1, self.count)

    def __call__(self, query: Tensor) -> Tensor:
        check_features("query", query, self.all_shots.shape[-1])
        with without_autocast(query):
            logits = _kernel(_unit(query), self.all_shots, self.sharpness) @ self.coefficients * self.targets
        return torch.where(self.has_shots, logits, -math.inf)
