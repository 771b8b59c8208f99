// Maximum and mean over the kept tokens.

#include "tokens.h"

namespace fastproto {
namespace {

template <class Element, int V>
struct Pool : Tokens<Element, V> {
    enum { X, MASK, MAX, MEAN };
    using Base = Tokens<Element, V>;
    struct Shared {
        float tops[WARPS][Base::WIDTH], totals[WARPS][Base::WIDTH];
        Index counts[WARPS];
    };

    static DEVICE float higher(float top, float x) { return x > top || x != x ? x : top; }

    static DEVICE void run(const Work& work, Shared& shared) {
        const View x = work.view(X), mask = work.view(MASK);
        float tops[V], totals[V] = {};
        UNROLLED for (int v = 0; v < V; ++v) tops[v] = -INFINITY;
        Index count = 0;
        for (Index first = 0; first < x.rows; first += THREADS) {
            float parts[V] = {};
            const bool keep = mask.keeps(Base::token(first, Base::lane()), x.rows);
            Base::read(x, work.tile, first, keep, [&](int, const float(&values)[V]) {
                UNROLLED for (int v = 0; v < V; ++v) tops[v] = higher(tops[v], values[v]), parts[v] += values[v];
                ++count;
            });
            UNROLLED for (int v = 0; v < V; ++v) totals[v] += parts[v];
        }
        UNROLLED for (int v = 0; v < V; ++v) {
            shared.tops[Base::warp()][Base::lane() * V + v] = tops[v];
            shared.totals[Base::warp()][Base::lane() * V + v] = totals[v];
        }
        if (Base::lane() == 0) shared.counts[Base::warp()] = count;
        __syncthreads();
        if (threadIdx.x >= Base::WIDTH) return;
        float top = -INFINITY, total = 0;
        count = 0;
        UNROLLED for (int w = 0; w < WARPS; ++w) {
            top = higher(top, shared.tops[w][threadIdx.x]), total += shared.totals[w][threadIdx.x];
            count += shared.counts[w];
        }
        const Index d = work.tile * Base::WIDTH + threadIdx.x;
        if (const View out = work.view(MAX)) out.set(0, d, count ? top : 0);
        if (const View out = work.view(MEAN)) out.set(0, d, count ? total / float(count) : 0);
    }
};

// The first kept token that reaches each feature's maximum, or −1. NaN beats every number.
template <class Element, int V>
struct Winners : Tokens<Element, V> {
    enum { X, MASK, OUT };
    using Base = Tokens<Element, V>;
    struct Shared {
        float tops[WARPS][Base::WIDTH];
        Index winners[WARPS][Base::WIDTH];
    };

    static DEVICE bool beats(float x, float top) { return x > top || (x != x && top == top); }

    static DEVICE void run(const Work& work, Shared& shared) {
        const View x = work.view(X), mask = work.view(MASK), out = work.view(OUT);
        float tops[V] = {};
        Index winners[V];
        UNROLLED for (int v = 0; v < V; ++v) winners[v] = -1;
        for (Index first = 0; first < x.rows; first += THREADS) {
            const bool keep = mask.keeps(Base::token(first, Base::lane()), x.rows);
            Base::read(x, work.tile, first, keep, [&](int lane, const float(&values)[V]) {
                UNROLLED for (int v = 0; v < V; ++v) {
                    if (winners[v] < 0 || beats(values[v], tops[v])) {
                        tops[v] = values[v], winners[v] = Base::token(first, lane);
                    }
                }
            });
        }
        UNROLLED for (int v = 0; v < V; ++v) {
            shared.tops[Base::warp()][Base::lane() * V + v] = tops[v];
            shared.winners[Base::warp()][Base::lane() * V + v] = winners[v];
        }
        __syncthreads();
        const Index d = work.tile * Base::WIDTH + threadIdx.x;
        if (threadIdx.x >= Base::WIDTH || d >= x.columns) return;
        float top = 0;
        Index winner = -1;
        UNROLLED for (int w = 0; w < WARPS; ++w) {
            const float value = shared.tops[w][threadIdx.x];
            const Index t = shared.winners[w][threadIdx.x];
            const bool wins = winner < 0 || beats(value, top) || (!beats(top, value) && t < winner);
            if (t >= 0 && wins) top = value, winner = t;
        }
        out.integer(d) = winner;
    }
};

// How many tokens a mask keeps.
struct Count : Defaults {
    enum { MASK, OUT };

    static DEVICE void run(const Work& work, Shared&) {
        const View mask = work.view(MASK);
        Index count = 0;
        ROLLED for (Index t = 0; t < mask.columns; t += THREADS) {
            count += __syncthreads_count(mask.keeps(t + threadIdx.x, mask.columns));
        }
        if (threadIdx.x == 0) work.view(OUT).set(0, 0, float(count));
    }
};

struct Pooled {
    enum { MASK, GRAD_MAX, GRAD_MEAN, WINNERS, COUNT, OUT };

    template <class T>
    static DEVICE T terms(const Work& work, Index b, Corner corner) {
        T terms;
        if (const View grad = work.view(GRAD_MEAN, b)) {
            const View counted = work.view(COUNT, b);
            const float count = counted ? counted.get(0, 0) : float(work.job.operands[OUT].view.rows);
            terms = T::of_row(grad, corner.column);
            T::each([&](int i, int j) { terms.at[i][j] = i ? terms.at[0][j] : terms.at[0][j] / count; });
        }
        if (const View grad = work.view(GRAD_MAX, b)) {
            const View winners = work.view(WINNERS, b);
            const T values = T::of_row(grad, corner.column);
            T::each([&](int i, int j) {
                const Index d = corner.column + T::column(j);
                if (d < grad.columns && winners.integer(d) == corner.row + T::row(i)) terms.at[i][j] += values.at[i][j];
            });
        }
        return terms;
    }
};

}  // namespace

void masked_pool_forward(Call& call) {
    const auto& [x, mask, max, mean] = call.take<4>();
    launch_on_tokens<Pool>(call, {x, mask.row()}, {max.row(), mean.row()});
}

void masked_pool_backward(Call& call) {
    const auto& [x, mask, grad_max, grad_mean, grad_x] = call.take<5>();
    const Tensor winners = grad_max ? call.allocate(grad_max.row(), DType::I64) : Tensor();
    const Tensor count = grad_mean && mask ? call.allocate(mask.row().resized(0, 1)) : Tensor();
    launch_on_tokens<Winners>(call, {x, mask.row()}, {winners});
    call.launch<Count>({mask.row()}, {count}, 1);
    Spread<Pooled>::launch(call, {mask.row(), grad_max.row(), grad_mean.row(), winners, count}, grad_x);
}

}  // namespace fastproto
