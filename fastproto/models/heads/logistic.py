"""A head that needs no training: logistic regression from the shots to their classes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastproto.models.heads import ranges
from fastproto.models.heads.base import Head
from fastproto.models.heads.linear import LinearClasses, as_rows, joined_shots
from fastproto.models.heads.prepared import PreparedClasses, kept_shots
from fastproto.models.heads.solutions import solved
from fastproto.ops.core.execute import without_autocast

MOST_PAIRS = 1 << 27  # of a shot and a class. The solver then holds 2 GB
_MOST_STEPS = 200
_STEPS_ON_A_DEVICE = 60  # which is not asked whether it has converged, since that would wait for it
_ABSENT = -1e30


class LogisticHead(Head):
    """Multinomial logistic regression (Tian et al., 2020, "Rethinking Few-Shot Image Classification").

    It fits the model of scikit-learn's `LogisticRegression(C=1 / ridge)`, with an intercept. The number of shots times
    that of classes may be at most 134 million.

    Args:
        ridge: the loss is the sum of the shots' cross-entropies, plus ridge / 2 times that of the squared weights.
        balanced: whether every class weighs the same in that sum, however many shots it has.
        normalize: whether all vectors are first scaled to unit length.
    """

    transductive = False
    takes_groups = True
    prepares_groups_together = True
    ignores_rotation = True

    def __init__(self, *, ridge: float = 0.03, balanced: bool = True, normalize: bool = True) -> None:
        super().__init__()
        self.ridge = ranges.positive("ridge", ridge)
        self.balanced = ranges.switch("balanced", balanced)
        self.normalize = ranges.switch("normalize", normalize)

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return self.prepare_groups([(support, support_mask)])[0]

    def prepare_groups(self, groups: Sequence[tuple[Tensor, Tensor | None]]) -> list[PreparedClasses]:
        groups = [self.checked(support, mask) for support, mask in groups]
        with without_autocast(groups[0][0]):
            problem, centre = self._problem(groups)
            name = f"logistic {self.ridge} {self.balanced} {self.normalize}"
            (solution,) = solved(name, problem.rows, 1, lambda: [_solution(problem)])
            weights = solution[..., :-1]
            bias = solution[..., -1] * problem.rows[..., :1, -1].sum(-1, keepdim=True) - (weights * centre).sum(-1)
        sizes = [support.shape[-3] for support, _ in groups]
        parts = zip(groups, weights.split(sizes, -2), bias.split(sizes, -1), strict=True)
        return [LinearClasses(*group, of_weights, of_bias, self.normalize) for group, of_weights, of_bias in parts]

    def _problem(self, groups: Sequence[tuple[Tensor, Tensor | None]]) -> tuple["_Problem", Tensor]:
        """Also the shots' mean (..., 1, D). Subtracting it changes only the intercept, and speeds the solver."""
        rows, is_shot = joined_shots(groups)
        counts = torch.cat([kept_shots(*group).sum(-1) for group in groups], -1)
        sizes = [support.shape[-3] for support, _ in groups]
        numbers = torch.arange(sum(sizes), device=rows.device).split(sizes)
        classes = torch.cat([x.repeat_interleave(s.shape[-2]) for x, (s, _) in zip(numbers, groups, strict=True)])
        if rows.dim() == 2 and rows.is_cpu and not torch.compiler.is_compiling():  # padding could double the work
            rows, classes, is_shot = rows[is_shot], classes[is_shot], is_shot[is_shot]
        if len(classes) * sum(sizes) > MOST_PAIRS:
            raise ValueError(
                f"the logistic head takes at most {MOST_PAIRS:,} pairs of a shot and a class, and here are "
                f"{len(classes):,} shots of {sum(sizes):,} classes; use another head, such as whitened-subspace"
            )
        rows = as_rows(rows, self.normalize)
        weights = is_shot.to(rows.dtype)
        shots = weights.sum(-1, keepdim=True).clamp(min=1)
        if self.balanced:
            weights = weights * shots / ((counts > 0).sum(-1, keepdim=True) * counts[..., classes]).clamp(min=1)
        centre = weights.unsqueeze(-2) @ rows / shots.unsqueeze(-1)
        rows = rows - centre
        # The intercept is the weight of one more feature. Its size is free, and one like the others' helps the solver.
        spread = ((weights * rows.detach().square().sum(-1)).sum(-1, keepdim=True) / shots).sqrt()
        constant = (spread / 2).clamp(min=self.ridge**0.5).expand_as(weights)
        absence = (counts == 0).to(rows.dtype).unsqueeze(-1) * _ABSENT
        rows = torch.cat([rows, constant.unsqueeze(-1)], -1)
        return _Problem(rows, weights.unsqueeze(-2) / self.ridge, classes, absence), centre


class _Problem(NamedTuple):
    """To find the solution (..., N, D + 1) with the least Σ weights · cross-entropy + ½ |all but its last column|²."""

    rows: Tensor  # (..., S, D + 1)
    weights: Tensor  # (..., 1, S)
    classes: Tensor  # (S)
    absence: Tensor  # (..., N, 1), the score of a class with no shot

    def gradient(self, solution: Tensor, probabilities: Tensor) -> Tensor:
        errors = probabilities * self.weights
        errors.scatter_add_(-2, self.classes.expand_as(self.weights), -self.weights)
        return errors @ self.rows + _without_intercept(solution)

    def score_curvature(self, probabilities: Tensor, change: Tensor) -> Tensor:
        """The Hessian of the cross-entropies by the scores (..., N, S), times a change of them."""
        weighted = probabilities * change
        return weighted.addcmul_(probabilities, weighted.sum(-2, keepdim=True), value=-1).mul_(self.weights)


def _without_intercept(x: Tensor) -> Tensor:
    return torch.cat([x[..., :-1], torch.zeros_like(x[..., -1:])], -1)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((-2, -1), keepdim=True)


def _ratio(a: Tensor, b: Tensor, is_active: Tensor) -> Tensor:
    """0 in the episodes that have converged. They stay as they are, so none depends on its batch."""
    return (a / b).where(is_active & (b > 0), 0)


def _steps(x: Tensor) -> tuple[range, bool, float]:
    """The solver's steps, whether it may stop early, and by what factor the squared gradient must have fallen then."""
    may_stop = x.is_cpu and not torch.compiler.is_compiling()
    return (
        range(_MOST_STEPS if may_stop else _STEPS_ON_A_DEVICE),
        may_stop,
        1e-20 if x.dtype == torch.float64 else 1e-10,
    )


def _solution(problem: _Problem) -> Tensor:
    """With a gradient by the implicit function theorem, so that autograd keeps none of the solver's steps."""
    fixed = problem._replace(rows=problem.rows.detach())
    S, D = fixed.rows.shape[-2:]
    if 0 < 2 * S <= D:  # the weights lie in the span of the shots
        basis, coordinates = torch.linalg.qr(fixed.rows[..., :-1].mT)
        small = _minimum(fixed._replace(rows=torch.cat([coordinates.mT, fixed.rows[..., -1:]], -1)))
        solution = torch.cat([small[..., :-1] @ basis.mT, small[..., -1:]], -1)
    else:
        solution = _minimum(fixed)
    if not problem.rows.requires_grad:
        return solution
    probabilities = (solution @ problem.rows.mT + problem.absence).softmax(-2)
    return solution - _NewtonStep.apply(problem.gradient(solution, probabilities), fixed, probabilities.detach())


def _minimum(problem: _Problem) -> Tensor:
    """By conjugate gradients (Polak and Ribière)."""
    rows = problem.rows
    solution = rows.new_zeros(*problem.absence.shape[:-1], rows.shape[-1])
    scores = problem.absence + torch.zeros_like(problem.weights)
    if not scores.numel():
        return solution
    probabilities = scores.softmax(-2)
    gradient = problem.gradient(solution, probabilities)
    direction, square = -gradient, _dot(gradient, gradient)
    steps, may_stop, tolerance = _steps(rows)
    goal = tolerance * square
    for _ in steps:
        is_active = square > goal
        if may_stop and not is_active.any():
            break
        change = direction @ rows.mT
        curvature = _dot(problem.score_curvature(probabilities, change), change)
        newton = _ratio(
            -_dot(gradient, direction), curvature + _dot(_without_intercept(direction), direction), is_active
        )
        # Along a step t, the curvature grows by at most exp(t · reach). This step is the best under that bound.
        reach = (change.amax(-2, keepdim=True) - change.amin(-2, keepdim=True)).amax(-1, keepdim=True)
        step = _ratio((newton.abs() * reach).log1p(), reach, is_active) * newton.sign()
        solution = solution + step * direction
        probabilities = scores.addcmul_(step, change).softmax(-2)
        previous, gradient = gradient, problem.gradient(solution, probabilities)
        direction = _ratio(_dot(gradient, gradient - previous), square, is_active).clamp(min=0) * direction - gradient
        square = _dot(gradient, gradient)
    return solution


class _NewtonStep(torch.autograd.Function):
    """The inverse Hessian times the gradient at the minimum. That is zero, but its derivative is not."""

    @staticmethod
    def forward(gradient: Tensor, problem: _Problem, probabilities: Tensor) -> Tensor:
        return torch.zeros_like(gradient)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, context.problem, context.probabilities = inputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        problem = context.problem
        # The scores of the classes with shots keep a sum of zero. The Hessian is singular outside that plane.
        has_shots = problem.absence == 0
        mean = (upstream * has_shots).sum(-2, keepdim=True) / has_shots.sum(-2, keepdim=True).clamp(min=1)
        residual = direction = (upstream - mean) * has_shots
        result, square = torch.zeros_like(upstream), _dot(residual, residual)
        steps, may_stop, tolerance = _steps(upstream)
        goal = tolerance * square
        with without_autocast(upstream):
            for _ in steps:
                is_active = square > goal
                if may_stop and not is_active.any():
                    break
                curved = problem.score_curvature(context.probabilities, direction @ problem.rows.mT) @ problem.rows
                curved += _without_intercept(direction)
                step = _ratio(square, _dot(direction, curved), is_active)
                result, residual = result + step * direction, residual - step * curved
                previous, square = square, _dot(residual, residual)
                direction = residual + _ratio(square, previous, is_active) * direction
        return result, None, None
