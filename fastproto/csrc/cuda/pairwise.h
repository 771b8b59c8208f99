// Σ_d f(a_id, b_jd) for all pairs of rows, and its gradients: a matrix product with another f than a times b.
//
// Each has a large tile, and a small one for when the large would leave multiprocessors idle.
#pragma once

#include "launch.h"
#include "tile.h"

namespace fastproto {

// Which side's rows a third matrix of factors goes with.
enum class Factors { NONE, OWN, OTHER };

// Term::add(sum, a, b, factor). Both tiles add in the same order, so a result does not depend on its neighbours.
template <class Term, int R>
struct PairSums : Defaults {
    enum { OWN, OTHER, FACTORS, OUT };
    using T = Tile<R, R>;
    static constexpr bool WEIGHTED = Term::FACTORS == Factors::OTHER;
    struct Shared {
        Panel<DEPTH, T::ROWS> own, other, factors;
    };

    static DEVICE void run(const Work& work, Shared& shared) {
        const View own = work.view(OWN), other = work.view(OTHER), factors = work.view(FACTORS);
        const Corner corner = Corner::of<T>(work.tile, other.rows);
        T total;
        for (Index d = 0; d < own.columns; d += DEPTH) {
            __syncthreads();  // the last panels have been read
            shared.own.fill(own.transposed(), d, corner.row);
            shared.other.fill(other.transposed(), d, corner.column);
            if (WEIGHTED) shared.factors.fill(factors.transposed(), d, corner.column);
            __syncthreads();  // the new panels are whole
            total.add(depth_from(d, own.columns), [&](float sum, int k, int i, int j) {
                const float factor = WEIGHTED ? shared.factors.at[k][T::column(j)] : 1;
                return Term::add(sum, shared.own.at[k][T::row(i)], shared.other.at[k][T::column(j)], factor);
            });
        }
        total.store(work.view(OUT), corner.row, corner.column);
    }
};

// Term::SCALE · Σ_j grad_ij · Term::slope(a_id, b_jd) · factor. A step is DEPTH rows j.
template <class Term, int R>
struct PairGradient : Defaults {
    enum { OWN, OTHER, FACTORS, GRAD, OUT };
    using T = Tile<R, R == 1 ? 2 : 4>;
    static constexpr Index LEAST_STEPS = 2;
    static constexpr int RESIDENT = R == 1 ? 2 : 1;
    struct Shared {
        Panel<DEPTH, T::ROWS> grad;
        Panel<DEPTH, T::COLUMNS> other, factors;
    };

    static DEVICE void run(const Work& work, Shared& shared) {
        const View out = work.view(OUT);
        const Corner corner = Corner::of<T>(work.tile, out.columns);
        T total;
        for (Index b = work.first; b < work.last; ++b) {
            const View other = work.view(OTHER, b), factors = work.view(FACTORS, b), grad = work.view(GRAD, b);
            const T own = T::of(work.view(OWN, b), corner.row, corner.column);
            T sums;
            for (Index first = work.first_step * DEPTH; first < work.last_step * DEPTH; first += DEPTH) {
                __syncthreads();
                shared.grad.fill(grad.transposed(), first, corner.row);
                shared.other.fill(other, first, corner.column);
                if (Term::FACTORS == Factors::OTHER) shared.factors.fill(factors, first, corner.column);
                __syncthreads();
                sums.add(depth_from(first, other.rows), [&](float sum, int k, int i, int j) {
                    float slope = Term::slope(own.at[i][j], shared.other.at[k][T::column(j)]);
                    if (Term::FACTORS == Factors::OTHER) slope *= shared.factors.at[k][T::column(j)];
                    return fmaf(shared.grad.at[k][T::row(i)], slope, sum);
                });
            }
            if (Term::FACTORS == Factors::OWN) {
                const T own_factors = T::of(factors, corner.row, corner.column);
                T::each([&](int i, int j) { sums.at[i][j] *= own_factors.at[i][j]; });
            }
            T::each([&](int i, int j) { total.at[i][j] += Term::SCALE * sums.at[i][j]; });
        }
        total.store(out, corner.row, corner.column);
    }
};

template <template <class, int> class Kernel, class Term>
void launch_pairwise(Call& call, Tensors inputs, const Tensor& out, Index steps = 1) {
    using Large = Kernel<Term, 4>;
    using Small = Kernel<Term, 1>;
    if (fills(out.resized(Tensor::RANK - 1, cdiv(steps, Large::LEAST_STEPS)), Large::T::ROWS, Large::T::COLUMNS)) {
        call.launch<Large>(inputs, {out}, tiles_of<typename Large::T>(out.rows(), out.columns()), steps);
    } else {
        call.launch<Small>(inputs, {out}, tiles_of<typename Small::T>(out.rows(), out.columns()), steps);
    }
}

template <class Term>
void pair_gradient(
    Call& call, const Tensor& own, const Tensor& other, const Tensor& factors, const Tensor& grad, const Tensor& out
) {
    launch_pairwise<PairGradient, Term>(call, {own, other, factors, grad}, out, cdiv(other.rows(), DEPTH));
}

}  // namespace fastproto
