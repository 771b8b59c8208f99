// Σ_h tanh(A |s − q| + P (s ⊙ q) + u_q + u_s)_h. The pair features are made in registers, inside the products.
//
// The queries are a leading dimension, so a block sees one query, and the N × K shots as one list. Backward keeps the
// slopes of tanh for all of a call's pairs, so its caller hands it the pairs in chunks.

#include "launch.h"
#include "tile.h"

namespace fastproto {
namespace {

enum { QUERY, SUPPORT, GAP_WEIGHTS, PRODUCT_WEIGHTS };
constexpr int WIDE = 4 * SIDE;

// The scores, stepping through the hidden units; or with SLOPES, a tile of the gradient of what tanh takes.
template <int R, bool SLOPES>
struct Hidden : Defaults {
    enum { QUERY_TERMS = 4, SHOT_TERMS, GRAD, OUT };
    using T = Tile<R, 4>;
    static constexpr int RESIDENT = R == 1 ? 2 : 1;
    struct Shared {
        Panel<1, DEPTH> query;
        Panel<DEPTH, T::ROWS> shots;
        Panel<DEPTH, WIDE> gap_weights, product_weights;
    };

    static DEVICE T hidden(const Work& work, Shared& shared, Index m, Index h) {
        const View query = work.view(QUERY), support = work.view(SUPPORT);
        const View gap_weights = work.view(GAP_WEIGHTS), product_weights = work.view(PRODUCT_WEIGHTS);
        T total = T::of(work.view(SHOT_TERMS), m, h);
        const T own = T::of_row(work.view(QUERY_TERMS), h);
        T::each([&](int i, int j) { total.at[i][j] += own.at[i][j]; });
        for (Index d = 0; d < query.columns; d += DEPTH) {
            __syncthreads();
            shared.query.fill(query, 0, d);
            shared.shots.fill(support.transposed(), d, m);
            shared.gap_weights.fill(gap_weights.transposed(), d, h);
            shared.product_weights.fill(product_weights.transposed(), d, h);
            __syncthreads();
            total.add(depth_from(d, query.columns), [&](float sum, int k, int i, int j) {
                const float x = shared.query.at[0][k], s = shared.shots.at[k][T::row(i)];
                sum = fmaf(fabsf(s - x), shared.gap_weights.at[k][T::column(j)], sum);
                return fmaf(s * x, shared.product_weights.at[k][T::column(j)], sum);
            });
        }
        return total;
    }

    static DEVICE void run(const Work& work, Shared& shared) {
        const Index H = work.view(GAP_WEIGHTS).rows;
        if constexpr (SLOPES) {
            const Corner corner = Corner::of<T>(work.tile, H);
            const View grad = work.view(GRAD);
            T slopes = hidden(work, shared, corner.row, corner.column);
            T::each([&](int i, int j) {
                slopes.at[i][j] = grad.get(corner.row + T::row(i), 0) * tanh_slope(slopes.at[i][j]);
            });
            slopes.store(work.view(OUT), corner.row, corner.column);
        } else {
            T total;
            for (Index h = work.first_step * WIDE; h < work.last_step * WIDE; h += WIDE) {
                const T units = hidden(work, shared, work.tile * T::ROWS, h);
                T::each([&](int i, int j) { total.at[i][j] += h + T::column(j) < H ? tanhf(units.at[i][j]) : 0; });
            }
            total.store_row_sums(work.view(OUT), work.tile * T::ROWS);
        }
    }
};

// The query's gradient steps through the shots. The support's is summed over the queries by the launch.
template <int R, int OF>
struct VectorGradient : Defaults {
    enum { SLOPES = 4, OUT };
    using T = Tile<R, 4>;
    static constexpr int RESIDENT = R == 1 ? 2 : 1;
    struct Shared {
        Panel<DEPTH, T::ROWS> slopes;
        Panel<DEPTH, WIDE> gap_weights, product_weights;
    };

    static DEVICE void run(const Work& work, Shared& shared) {
        const View out = work.view(OUT);
        const Corner corner = Corner::of<T>(work.tile, out.columns);
        T total;
        for (Index b = work.first; b < work.last; ++b) {
            const View gap_weights = work.view(GAP_WEIGHTS, b), product_weights = work.view(PRODUCT_WEIGHTS, b);
            const View slopes = work.view(SLOPES, b);
            for (Index step = work.first_step; step < work.last_step; ++step) {
                const Index m = OF == QUERY ? step * T::ROWS : corner.row;
                T gaps, products;
                for (Index h = 0; h < slopes.columns; h += DEPTH) {
                    __syncthreads();
                    shared.slopes.fill(slopes.transposed(), h, m);
                    shared.gap_weights.fill(gap_weights, h, corner.column);
                    shared.product_weights.fill(product_weights, h, corner.column);
                    __syncthreads();
                    gaps.add_product(depth_from(h, slopes.columns), shared.slopes, shared.gap_weights);
                    products.add_product(depth_from(h, slopes.columns), shared.slopes, shared.product_weights);
                }
                const T xs = T::of_row(work.view(QUERY, b), corner.column);
                const T shots = T::of(work.view(SUPPORT, b), m, corner.column);
                T::each([&](int i, int j) {
                    const float x = xs.at[i][j], s = shots.at[i][j];
                    const float gap = s == x ? 0 : (s < x) == (OF == QUERY) ? gaps.at[i][j] : -gaps.at[i][j];
                    const float term = fmaf(products.at[i][j], OF == QUERY ? s : x, gap);
                    if (m + T::row(i) < slopes.rows) total.at[i][j] += term;
                });
            }
        }
        if constexpr (OF == QUERY) total.store_column_sums(out, corner.column, shared.gap_weights);
        else total.store(out, corner.row, corner.column);
    }
};

// A tile of (hidden unit, feature). A step is DEPTH shots.
template <int OF>
struct WeightGradient : Defaults {
    enum { SLOPES = 2, OUT };
    using T = Tile<4, 4>;
    static constexpr Index LEAST_STEPS = 2;
    struct Shared {
        Panel<DEPTH, WIDE> slopes, shots;
    };

    static DEVICE void run(const Work& work, Shared& shared) {
        const View out = work.view(OUT);
        const Corner corner = Corner::of<T>(work.tile, out.columns);
        T total;
        for (Index b = work.first; b < work.last; ++b) {
            const View support = work.view(SUPPORT, b), slopes = work.view(SLOPES, b);
            const auto xs = Tile<1, 4>::of_row(work.view(QUERY, b), corner.column);
            for (Index m = work.first_step * DEPTH; m < work.last_step * DEPTH; m += DEPTH) {
                __syncthreads();
                shared.slopes.fill(slopes, m, corner.row);
                shared.shots.fill(support, m, corner.column);
                __syncthreads();
                total.add(depth_from(m, support.rows), [&](float sum, int k, int i, int j) {
                    const float x = xs.at[0][j], s = shared.shots.at[k][T::column(j)];
                    return fmaf(shared.slopes.at[k][T::row(i)], OF == GAP_WEIGHTS ? fabsf(s - x) : s * x, sum);
                });
            }
        }
        total.store(out, corner.row, corner.column);
    }
};

// The inputs as (..., Q, 1, D) and (..., 1, rows, columns).
struct Layer {
    Tensor query, shots, gap_weights, product_weights, query_terms, shot_terms;

    explicit Layer(Call& call) {
        const auto& [vectors, support, gaps, products, terms, support_terms] = call.take<6>();
        query = vectors.row(), shots = call.merged(support, 1).unsqueezed(2);
        gap_weights = gaps.unsqueezed(2), product_weights = products.unsqueezed(2);
        query_terms = terms.row(), shot_terms = call.merged(support_terms, 1).unsqueezed(2);
    }

    template <int R>
    void scores(Call& call, const Tensor& out) const {
        const Tensors inputs = {query, shots, gap_weights, product_weights, query_terms, shot_terms, Tensor()};
        call.launch<Hidden<R, false>>(inputs, {out}, cdiv(shots.rows(), SIDE * R), cdiv(gap_weights.rows(), WIDE));
    }

    template <int R>
    void slopes_and_vectors(Call& call, const Tensor& grad, const Tensor& slopes) const {
        const Tensor &grad_query = call.operands[7], &grad_support = call.operands[8];
        const Index rows = cdiv(shots.rows(), SIDE * R), features = cdiv(query.columns(), WIDE);
        const Tensors all = {query, shots, gap_weights, product_weights, query_terms, shot_terms, grad};
        call.launch<Hidden<R, true>>(all, {slopes}, rows * cdiv(slopes.columns(), WIDE));
        const Tensors inputs = {query, shots, gap_weights, product_weights, slopes};
        call.launch<VectorGradient<R, QUERY>>(inputs, {grad_query.row()}, features, rows);
        call.launch<VectorGradient<R, SUPPORT>>(inputs, {grad_support.merged(1).unsqueezed(2)}, rows * features);
    }
};

}  // namespace

void multi_cross_scores_forward(Call& call) {
    const Layer layer(call);
    const Tensor out = call.operands[6].merged(0).column();
    if (fills(out.resized(0, layer.gap_weights.rows()), WIDE, WIDE)) layer.scores<4>(call, out);
    else layer.scores<1>(call, out);
}

void multi_cross_scores_backward(Call& call) {
    const Layer layer(call);
    const auto& [grad_gaps, grad_products, grad_query_terms, grad_shot_terms] = call.take<4>(9);
    const Index H = layer.gap_weights.rows();
    const Tensor grad = call.merged(call.operands[6], 0).column(), slopes = call.allocate(grad.resized(0, H));
    if (fills(slopes, WIDE, WIDE)) layer.slopes_and_vectors<4>(call, grad, slopes);
    else layer.slopes_and_vectors<1>(call, grad, slopes);
    const Tensors inputs = {layer.query, layer.shots, slopes};
    const Index tiles = tiles_of<Tile<4, 4>>(H, layer.query.columns()), steps = cdiv(slopes.rows(), DEPTH);
    call.launch<WeightGradient<GAP_WEIGHTS>>(inputs, {grad_gaps.unsqueezed(2)}, tiles, steps);
    call.launch<WeightGradient<PRODUCT_WEIGHTS>>(inputs, {grad_products.unsqueezed(2)}, tiles, steps);
    call.sum(slopes.row(), grad_query_terms.row().row());
    call.sum(slopes, grad_shot_terms.merged(1).unsqueezed(2));
}

}  // namespace fastproto
