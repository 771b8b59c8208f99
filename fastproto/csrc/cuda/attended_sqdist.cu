// The weighted distance to the attended prototype. Query minus prototype is summed as Σ_k a_k (q − s_k).
//
// The classes are a leading dimension, so a block sees one class: a tile of (query, feature), and its shots, SIDE at
// a time. The sum over classes in the query's gradient is then the launch's sum over a broadcast.

#include "launch.h"
#include "tile.h"

namespace fastproto {
namespace {

enum { QUERY, SUPPORT, LOGITS, SCORES, MASK, GRAD, OUT };
constexpr int R = 2;
using T = Tile<R, 4>;

struct Staged {
    Panel<SIDE, T::ROWS> weights;
    Panel<SIDE, T::COLUMNS> shots;
    Panel<T::ROWS, T::COLUMNS> terms;
    bool keep[SIDE];
};

// A tile of queries' attention to one class.
struct Attention {
    View query, support, logits, scores, mask;
    Index first_query;
    Staged& shared;
    Softmax softmax[R];

    DEVICE Attention(const Work& work, Index b, Index first_query, Staged& shared)
        : query(work.view(QUERY, b)), support(work.view(SUPPORT, b)), logits(work.view(LOGITS, b)),
          scores(work.view(SCORES, b)), mask(work.view(MASK, b)), first_query(first_query), shared(shared) {
        UNROLLED for (int i = 0; i < R; ++i) softmax[i] = Softmax::of<SIDE>(logits, first_query + T::row(i), mask);
    }

    DEVICE bool has_shots() const { return softmax[0].total != 0; }
    DEVICE int shots_from(Index first) const { return int(smaller(SIDE, support.rows - first)); }

    DEVICE void stage(Index first_shot, Index d) const {
        const int k = T::column(0);
        const bool keep = mask.keeps(first_shot + k, support.rows);
        __syncthreads();
        UNROLLED for (int i = 0; i < R; ++i) {
            const float logit = logits.get(first_query + T::row(i), first_shot + k);
            shared.weights.at[k][T::row(i)] = keep ? softmax[i].weight(logit) : 0;
        }
        if (threadIdx.x < SIDE) shared.keep[k] = keep;
        shared.shots.fill(support, first_shot, d);
        __syncthreads();
    }

    // The queries x minus their prototypes. It leaves the last shots staged.
    DEVICE T difference(const T& x, Index d) const {
        T total;
        for (Index first = 0; first < support.rows; first += SIDE) {
            stage(first, d);
            total.add(shots_from(first), [&](float sum, int k, int i, int j) {
                const float to_shot = x.at[i][j] - shared.shots.at[k][T::column(j)];
                return shared.keep[k] ? fmaf(shared.weights.at[k][T::row(i)], to_shot, sum) : sum;
            });
        }
        return total;
    }

    DEVICE T weighted(T tile, Index d) const {
        if (!scores) return tile;
        const T z = T::of_row(scores, d);
        T::each([&](int i, int j) { tile.at[i][j] *= z.at[i][j]; });
        return tile;
    }
};

struct Distances : Defaults {
    using Shared = Staged;

    static DEVICE void run(const Work& work, Shared& shared) {
        const Attention attention(work, work.first, work.tile * T::ROWS, shared);
        T total;
        for (Index d = 0; d < attention.query.columns; d += T::COLUMNS) {
            const T difference = attention.difference(T::of(attention.query, attention.first_query, d), d);
            const T pull = attention.weighted(difference, d);
            T::each([&](int i, int j) { total.at[i][j] = fmaf(pull.at[i][j], difference.at[i][j], total.at[i][j]); });
        }
        if (!attention.has_shots()) T::each([&](int i, int j) { total.at[i][j] = INFINITY; });
        total.store_row_sums(work.view(OUT), attention.first_query);
    }
};

// The support's and the scores' gradients step through the queries, and the logits' through the features.
template <int OF>
struct Gradient : Defaults {
    using Shared = Staged;
    static constexpr Index LEAST_STEPS = 4;

    static DEVICE void run(const Work& work, Shared& shared) {
        const View out = work.view(OUT);
        using Own = std::conditional_t<OF == SUPPORT, Tile<1, 4>, std::conditional_t<OF == LOGITS, Tile<R, 1>, T>>;
        const Corner corner = Corner::of<Own>(work.tile, out.columns);
        Own total;
        for (Index b = work.first; b < work.last; ++b) {
            for (Index step = work.first_step; step < work.last_step; ++step) {
                const Index q = OF == QUERY || OF == LOGITS ? corner.row : step * T::ROWS;
                const Index d = OF == LOGITS ? step * T::COLUMNS : corner.column;
                const Attention attention(work, b, q, shared);
                const View grad = work.view(GRAD, b);
                const T x = T::of(attention.query, q, d), difference = attention.difference(x, d);
                T terms = OF == SCORES ? difference : attention.weighted(difference, d);
                T::each([&](int i, int j) {
                    const float term = terms.at[i][j] * (OF == SCORES ? difference.at[i][j] : 2);
                    const bool counts = attention.has_shots() && q + T::row(i) < grad.rows;
                    terms.at[i][j] = counts ? grad.get(q + T::row(i), 0) * term : 0;
                });
                if constexpr (OF == SUPPORT) by_shots(total, attention, corner.row, d, terms);
                else if constexpr (OF == LOGITS) by_logits(total, attention, corner.column, d, terms, x, difference);
                else T::each([&](int i, int j) { total.at[i][j] += terms.at[i][j]; });
            }
        }
        if constexpr (OF == SCORES) total.store_column_sums(out, corner.column, shared.terms);
        else total.store(out, corner.row, corner.column);
    }

    // −Σ_q a_qk · terms_qd. A row of threads takes a shot.
    static DEVICE void by_shots(Tile<1, 4>& total, const Attention& attention, Index first, Index d, const T& terms) {
        Staged& shared = attention.shared;
        if (attention.support.rows > SIDE) attention.stage(first, d);
        T::each([&](int i, int j) { shared.terms.at[T::row(i)][T::column(j)] = terms.at[i][j]; });
        __syncthreads();
        const int k = Tile<1, 4>::row(0);
        total.add(shared.keep[k] ? T::ROWS : 0, [&](float sum, int q, int, int j) {
            return fmaf(-shared.weights.at[k][q], shared.terms.at[q][T::column(j)], sum);
        });
    }

    // a_qk Σ_d terms_qd · (prototype − s_k)_d. A column of threads takes a shot.
    static DEVICE void by_logits(
        Tile<R, 1>& total, const Attention& attention, Index first, Index d, const T& terms, const T& x,
        const T& difference
    ) {
        const Staged& shared = attention.shared;
        if (attention.support.rows > SIDE) attention.stage(first, d);
        for (int k = 0; k < attention.shots_from(first); ++k) {
            if (!shared.keep[k]) continue;
            T products;
            T::each([&](int i, int j) {
                const float to_shot = x.at[i][j] - shared.shots.at[k][T::column(j)];
                products.at[i][j] = terms.at[i][j] * (to_shot - difference.at[i][j]);
            });
            UNROLLED for (int i = 0; i < R; ++i) {
                const float sum = products.row_sum(i);
                if (T::column(0) == k) total.at[i][0] = fmaf(shared.weights.at[k][T::row(i)], sum, total.at[i][0]);
            }
        }
    }
};

// (..., Q, N, K) as (..., N, Q, K), and (..., Q, N) as (..., N, Q, 1).
Tensor by_class(const Tensor& x) { return x.moved(1, 2); }
Tensor pairs_by_class(const Tensor& x) { return by_class(x.column()); }

}  // namespace

void attended_sqdist_forward(Call& call) {
    const auto& [query, support, logits, scores, mask, out] = call.take<6>();
    const Tensors inputs = {query.unsqueezed(2), support, by_class(logits), scores.row(), mask.row(), Tensor()};
    call.launch<Distances>(inputs, {pairs_by_class(out)}, cdiv(query.rows(), T::ROWS));
}

void attended_sqdist_backward(Call& call) {
    const auto& [query, support, logits, scores, mask, grad, grad_query, grad_support, grad_logits, grad_scores] =
        call.take<10>();
    const Tensor pairs = pairs_by_class(grad);
    const Tensors inputs = {query.unsqueezed(2), support, by_class(logits), scores.row(), mask.row(), pairs};
    const Index queries = cdiv(query.rows(), T::ROWS), features = cdiv(query.columns(), T::COLUMNS);
    const Index shots = cdiv(support.rows(), SIDE);
    call.launch<Gradient<QUERY>>(inputs, {grad_query.unsqueezed(2)}, queries * features);
    call.launch<Gradient<SUPPORT>>(inputs, {grad_support}, shots * features, queries);
    call.launch<Gradient<LOGITS>>(inputs, {by_class(grad_logits)}, queries * shots, features);
    call.launch<Gradient<SCORES>>(inputs, {grad_scores.row()}, features, queries);
}

}  // namespace fastproto
