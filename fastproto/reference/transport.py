"""The earth mover's distance as a linear programme, which SciPy solves."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto.reference.dtypes import wide_dtype, widened

_OPTIONS = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10, "presolve": False}
_TOTAL_FLOW = 2.0**13  # the solver's tolerances are absolute, so a larger total makes them finer
_COST_RANGE = 2.0**30  # the solver is given no cost that is more than this many times its unit
_NO_MASS = 2.0**-62  # as a share of the total


def emd(cost: Tensor, row_mass: Tensor | None = None, column_mass: Tensor | None = None) -> Tensor:
    """(..., T, S), (..., T), (..., S) → (...).

    Near a solution the distance is linear in the costs, and linear in the masses' shares. So it is written as the
    solver's result plus terms that are zero, and have the right derivatives.
    """
    if cost.is_meta:  # only the shape and dtype are wanted
        return sum((x.sum(-1) for x in (row_mass, column_mass) if x is not None), widened(cost).sum((-2, -1)))
    costs = cost.cpu().double()
    rows, columns = _shares(row_mass, cost.shape[-2]), _shares(column_mass, cost.shape[-1])
    batch = torch.broadcast_shapes(costs.shape[:-2], rows.shape[:-1], columns.shape[:-1])
    costs, rows, columns = (x.expand(*batch, *x.shape[-rank:]) for x, rank in [(costs, 2), (rows, 1), (columns, 1)])
    distance, flow, potentials = _Solve.apply(costs.detach(), rows.detach(), columns.detach())

    shares = torch.cat([rows, columns], -1)
    change_of_shares = shares - shares.detach()
    if (row_mass is not None or column_mass is not None) and flow.numel():
        flow = flow + _change_of_flow(flow > 0, change_of_shares)
    costs = torch.where(flow == 0, 0, costs)
    distance = distance + (flow * (costs - costs.detach())).sum((-2, -1)) + (potentials * change_of_shares).sum(-1)
    return distance.to(wide_dtype(cost.dtype)).to(cost.device)


def _shares(mass: Tensor | None, count: int) -> Tensor:
    """The masses over their sum, in float64 on the CPU. Zeros stay zeros, and a negative mass stays negative."""
    mass = torch.ones(count, dtype=torch.float64, device="cpu") if mass is None else mass.cpu().double()
    if count == 0:
        return mass
    most = mass.detach().abs().amax(-1, keepdim=True)
    mass = mass / torch.where(most == 0, 1, most)  # the sum must not overflow
    return mass / torch.where(most == 0, 1, torch.where(mass < 0, -mass, mass).sum(-1, keepdim=True))


def _change_of_flow(is_used: Tensor, change_of_shares: Tensor) -> Tensor:
    """How the flow over the pairs in use, (..., T, S), follows a change in its rows' and columns' sums."""
    used = is_used.double()
    upper = torch.cat([used.sum(-1).diag_embed(), used], -1)
    lower = torch.cat([used.mT, used.sum(-2).diag_embed()], -1)
    parts = torch.linalg.pinv(torch.cat([upper, lower], -2), hermitian=True) @ change_of_shares.unsqueeze(-1)
    of_rows, of_columns = parts.split(list(used.shape[-2:]), -2)
    return used * (of_rows + of_columns.mT)


class _Solve(torch.autograd.Function):
    """`_solve` for a batch. It has no derivatives, and is a `Function` so that vmap hands it plain tensors."""

    @staticmethod
    def forward(cost: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch = cost.shape[:-2]
        results = np.empty(batch), np.empty(cost.shape), np.empty((*batch, sum(cost.shape[-2:])))
        for at in np.ndindex(*batch):
            problem = (np.array(x[at].tolist()).reshape(x[at].shape) for x in (cost, rows, columns))
            results[0][at], results[1][at], results[2][at] = _solve(*problem)
        return torch.from_numpy(results[0]), torch.from_numpy(results[1]), torch.from_numpy(results[2])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], *args: Tensor) -> tuple[Any, int]:
        pairs = zip(args, dims, strict=True)
        return _Solve.apply(
            *(x.expand(info.batch_size, *x.shape) if d is None else x.movedim(d, 0) for x, d in pairs)
        ), 0


@np.errstate(over="ignore", invalid="ignore")
def _solve(cost: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> tuple[Any, Any, Any]:
    """One problem's distance, its flow, and the potentials of its rows and then of its columns."""
    if (rows < 0).any() or (columns < 0).any():
        raise ValueError(f"emd: {'row_mass' if (rows < 0).any() else 'column_mass'} must not be negative")
    has_row, has_column = rows >= _NO_MASS, columns >= _NO_MASS
    pairs = np.ix_(has_row, has_column)
    if np.isnan(rows).any() or np.isnan(columns).any() or not (cost[pairs] > -math.inf).all():
        return math.nan, math.nan, math.nan
    solution = _programme(cost[pairs], rows[has_row], columns[has_column])
    if solution is None:
        return math.inf, 0, 0
    flow = np.zeros_like(cost)
    flow[pairs], u, v = solution
    # Without mass, a row's or column's potential is what its first bit of mass would cost.
    of_rows = np.fmin.reduce(cost[:, has_column] - v, 1)
    of_columns = np.fmin.reduce(cost[has_row] - u[:, None], 0)
    of_rows[has_row], of_columns[has_column] = u, v
    potentials = np.concatenate([of_rows - rows[has_row] @ u, of_columns - columns[has_column] @ v])
    return flow[flow > 0] @ cost[flow > 0], flow, np.nan_to_num(potentials, posinf=0, neginf=0)


def _programme(cost: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> tuple[Any, Any, Any] | None:
    """The flow and both sides' potentials, for positive shares; None if every flow costs +inf.

    The solver overlooks differences far below the unit in which it is given the costs. So where the pairs in use turn
    out to be much cheaper than that, the problem is solved again in their unit.
    """
    from scipy import optimize, sparse

    i, j = np.nonzero(cost < math.inf)
    if len(i) == 0:
        return None
    places = np.concatenate([i, len(rows) + j]), np.tile(np.arange(len(i)), 2)
    sums = sparse.csr_matrix((np.ones(2 * len(i)), places), (len(rows) + len(columns), len(i)))
    totals = np.concatenate([rows, columns]) * _TOTAL_FLOW
    allowed = cost[i, j]
    size = np.abs(allowed).max()
    while True:
        unit = math.ldexp(1, max(math.frexp(size)[1] - 10, -1074))
        scaled = np.minimum(allowed / unit, _COST_RANGE)
        result = optimize.linprog(scaled, A_eq=sums, b_eq=totals, method="highs-ds", options=_OPTIONS)
        if result.status == 2:
            return None
        if not result.success:
            raise RuntimeError(f"emd: SciPy could not solve a problem: {result.message}")
        is_used = result.x > _OPTIONS["primal_feasibility_tolerance"]
        size, before = np.abs(allowed[is_used]).max(), size
        if not 0 < size < before / 16:
            break
    flow = np.zeros_like(cost)
    flow[i, j] = np.where(is_used, result.x / _TOTAL_FLOW, 0)
    potentials = result.eqlin.marginals * unit
    return flow, potentials[: len(rows)], potentials[len(rows) :]
