// Attention in both directions between two sequences, a launch for each.
//
// A block owns 32 tokens of side A and streams side B past them, 64 at a time, with a running softmax. Runs of
// padding are skipped. A score has the same bits from either side, so it fits the denominator that the other found.

#include "launch.h"
#include "tile.h"

namespace fastproto {
namespace {

enum { A, B, MASK_A, MASK_B };
enum { TOP, TOTAL, DRIFT, STATISTICS };
constexpr int R = 2, C = 4, GROUPS = 4;  // a block's output is GROUPS tiles wide
using T = Tile<R, C>;
using Wide = Tile<R, C * GROUPS>;

struct Staged {
    Panel<DEPTH, T::ROWS> left;
    Panel<T::COLUMNS, T::ROWS> weights;
    union {
        Panel<DEPTH, T::COLUMNS> right;
        Panel<T::COLUMNS, T::COLUMNS> values;
    };
    bool keep[T::COLUMNS];
};

// A block's tokens of A, against the run of B's tokens that `reach` last moved to.
struct Pairs {
    View a, b, mask_b;
    Index row, column = 0;
    Staged& shared;
    bool keep_row[R], any_row;

    DEVICE Pairs(const Work& work, Index element, Index row, Staged& shared)
        : a(work.view(A, element)), b(work.view(B, element)), mask_b(work.view(MASK_B, element)), row(row),
          shared(shared) {
        const View mask = work.view(MASK_A, element);
        bool any = false;
        UNROLLED for (int i = 0; i < R; ++i) any |= keep_row[i] = mask.keeps(row + T::row(i), a.rows);
        any_row = __syncthreads_or(any);
    }

    // Whether any pair is kept there.
    DEVICE bool reach(Index first) {
        if (!any_row) return false;
        const bool keep = threadIdx.x < T::COLUMNS && mask_b.keeps(first + threadIdx.x, b.rows);
        __syncthreads();
        if (threadIdx.x < T::COLUMNS) shared.keep[threadIdx.x] = keep;
        column = first;
        return __syncthreads_or(keep);
    }

    DEVICE bool keeps(int i, int j) const { return keep_row[i] && shared.keep[T::column(j)]; }

    // Of the rows of two matrices, shaped like A and like B; `masked` where a pair is not kept.
    DEVICE T dots(const View& left, const View& right, float scale, float masked) const {
        T total;
        for (Index d = 0; d < left.columns; d += DEPTH) {
            __syncthreads();
            shared.left.fill(left.transposed(), d, row);
            shared.right.fill(right.transposed(), d, column);
            __syncthreads();
            total.add_product(depth_from(d, left.columns), shared.left, shared.right);
        }
        T::each([&](int i, int j) { total.at[i][j] = keeps(i, j) ? scale * total.at[i][j] : masked; });
        return total;
    }

    // Adds weights · values to the kept rows, over the kept columns, for the features from d.
    DEVICE void mix(T (&totals)[GROUPS], const T& weights, const View& values, Index d) const {
        __syncthreads();
        T::each([&](int i, int j) { shared.weights.at[T::column(j)][T::row(i)] = weights.at[i][j]; });
        UNROLLED for (int g = 0; g < GROUPS; ++g) {
            if (d + g * T::COLUMNS >= values.columns) break;
            if (g > 0) __syncthreads();
            shared.values.fill(values, column, d + g * T::COLUMNS);
            __syncthreads();
            T part;
            part.add(int(smaller(T::COLUMNS, values.rows - column)), [&](float sum, int k, int i, int j) {
                const float weight = shared.weights.at[k][T::row(i)];
                return shared.keep[k] ? fmaf(weight, shared.values.at[k][T::column(j)], sum) : sum;
            });
            T::each([&](int i, int j) { totals[g].at[i][j] += keep_row[i] ? part.at[i][j] : 0; });
        }
    }
};

struct RunningSoftmax {
    float top[R], total[R] = {}, shrink[R];

    DEVICE RunningSoftmax() {
        UNROLLED for (int i = 0; i < R; ++i) top[i] = -INFINITY;
    }

    // Turns scores into weights before division. What is summed so far must be multiplied by `shrink`.
    DEVICE T step(T scores) {
        UNROLLED for (int i = 0; i < R; ++i) {
            float higher = top[i];
            UNROLLED for (int j = 0; j < C; ++j) higher = fmaxf(higher, scores.at[i][j]);
            higher = lanes_max<SIDE>(higher);
            const float shift = higher == -INFINITY ? 0 : higher;
            shrink[i] = expf(top[i] - shift), top[i] = higher;
            UNROLLED for (int j = 0; j < C; ++j) scores.at[i][j] = expf(scores.at[i][j] - shift);
            total[i] = fmaf(total[i], shrink[i], scores.row_sum(i));
        }
        return scores;
    }
};

struct Attend : Defaults {
    enum { OUT = 4 };
    using Shared = Staged;
    static constexpr int RESIDENT = 1;

    static DEVICE void run(const Work& work, Shared& shared) {
        const View out = work.view(OUT);
        const Corner corner = Corner::of<Wide>(work.tile, out.columns);
        Pairs pairs(work, work.first, corner.row, shared);
        RunningSoftmax softmax;
        T totals[GROUPS];
        bool seen = false;
        for (Index first = 0; first < pairs.b.rows; first += T::COLUMNS) {
            if (!pairs.reach(first)) continue;
            const T weights = softmax.step(pairs.dots(pairs.a, pairs.b, work.job.scalar, -INFINITY));
            UNROLLED for (T& total : totals) T::each([&](int i, int j) { total.at[i][j] *= softmax.shrink[i]; });
            pairs.mix(totals, weights, pairs.b, corner.column);
            seen = true;
        }
        UNROLLED for (int g = 0; g < GROUPS; ++g) {
            T& total = totals[g];
            T::each([&](int i, int j) {
                total.at[i][j] = seen && pairs.keep_row[i] ? total.at[i][j] / softmax.total[i] : 0;
            });
            total.store(out, corner.row, corner.column + g * T::COLUMNS);
        }
    }
};

// For each token of A: its largest score, its denominator, and the weighted mean of its weights' gradients.
struct Statistics : Defaults {
    enum { GRAD_A = 4, OUT };
    using Shared = Staged;

    static DEVICE void run(const Work& work, Shared& shared) {
        Pairs pairs(work, work.first, work.tile * T::ROWS, shared);
        const View grad = work.view(GRAD_A), out = work.view(OUT);
        RunningSoftmax softmax;
        float drift[R] = {};
        for (Index first = 0; first < pairs.b.rows; first += T::COLUMNS) {
            if (!pairs.reach(first)) continue;
            const T weights = softmax.step(pairs.dots(pairs.a, pairs.b, work.job.scalar, -INFINITY));
            T grads = pairs.dots(grad, pairs.b, 1, 0);
            T::each([&](int i, int j) { grads.at[i][j] *= weights.at[i][j]; });
            UNROLLED for (int i = 0; i < R; ++i) drift[i] = fmaf(drift[i], softmax.shrink[i], grads.row_sum(i));
        }
        UNROLLED for (int i = 0; i < R; ++i) {
            const int which = T::column(0);
            const float top = softmax.top[i], total = softmax.total[i];
            out.set(pairs.row + T::row(i), which, which == TOP ? top : which == TOTAL ? total : drift[i] / total);
        }
    }
};

// A step is one run of B's tokens.
struct Gradient : Defaults {
    enum { GRAD_A = 4, GRAD_B, STATISTICS_A, STATISTICS_B, OUT };
    using Shared = Staged;
    static constexpr Index LEAST_STEPS = 2;
    static constexpr int RESIDENT = 1;

    // Adds one direction's part of the scores' gradient to `slopes`, and returns its weights.
    static DEVICE T add_slopes(T& slopes, const Work& work, Index b, const Pairs& pairs, const T& scores, bool of_a) {
        const T grads = pairs.dots(work.view(of_a ? GRAD_A : int(A), b), work.view(of_a ? int(B) : GRAD_B, b), 1, 0);
        const float* found = reinterpret_cast<float*>(work.view(of_a ? STATISTICS_A : STATISTICS_B, b).data);
        T weights;
        T::each([&](int i, int j) {
            if (!pairs.keeps(i, j)) return;
            const float* own = found + STATISTICS * (of_a ? pairs.row + T::row(i) : pairs.column + T::column(j));
            weights.at[i][j] = Softmax{own[TOP], own[TOTAL]}.weight(scores.at[i][j]);
            slopes.at[i][j] = fmaf(weights.at[i][j], grads.at[i][j] - own[DRIFT], slopes.at[i][j]);
        });
        return weights;
    }

    static DEVICE void run(const Work& work, Shared& shared) {
        const Corner corner = Corner::of<Wide>(work.tile, work.view(OUT).columns);
        const float scale = work.job.scalar;
        T totals[GROUPS];
        for (Index b = work.first; b < work.last; ++b) {
            Pairs pairs(work, b, corner.row, shared);
            for (Index step = work.first_step; step < work.last_step; ++step) {
                if (!pairs.reach(step * T::COLUMNS)) continue;
                const T scores = pairs.dots(pairs.a, pairs.b, scale, -INFINITY);
                T slopes, weights;
                ROLLED for (int side = 0; side < 2; ++side) weights = add_slopes(slopes, work, b, pairs, scores, !side);
                ROLLED for (int part = 0; part < 2; ++part) {  // as a value for B's tokens, and then through the scores
                    pairs.mix(totals, weights, work.view(part ? int(B) : GRAD_B, b), corner.column);
                    T::each([&](int i, int j) { weights.at[i][j] = scale * slopes.at[i][j]; });
                }
            }
        }
        const View out = work.view(OUT);
        UNROLLED for (int g = 0; g < GROUPS; ++g) totals[g].store(out, corner.row, corner.column + g * T::COLUMNS);
    }
};

}  // namespace

void cross_attention_forward(Call& call) {
    const Tensor *xs = call.operands, *masks = xs + 2, *outs = xs + 4;
    for (int a = 0, b = 1; a < 2; ++a, --b) {
        const Index tiles = tiles_of<Wide>(xs[a].rows(), xs[a].columns());
        call.launch<Attend>({xs[a], xs[b], masks[a].row(), masks[b].row()}, {outs[a]}, tiles);
    }
}

void cross_attention_backward(Call& call) {
    const Tensor *xs = call.operands, *masks = xs + 2, *grads = xs + 4, *outs = xs + 6;
    Tensor found[2];
    for (int a = 0, b = 1; a < 2; ++a, --b) {
        found[a] = call.allocate(grads[a].resized(0, STATISTICS));
        const Tensors inputs = {xs[a], xs[b], masks[a].row(), masks[b].row(), grads[a]};
        call.launch<Statistics>(inputs, {found[a]}, cdiv(xs[a].rows(), T::ROWS));
    }
    for (int a = 0, b = 1; a < 2; ++a, --b) {
        const Tensors inputs = {xs[a], xs[b], masks[a].row(), masks[b].row(), grads[a], grads[b], found[a], found[b]};
        const Index tiles = tiles_of<Wide>(xs[a].rows(), xs[a].columns());
        call.launch<Gradient>(inputs, {outs[a]}, tiles, cdiv(xs[b].rows(), T::COLUMNS));
    }
}

}  // namespace fastproto
