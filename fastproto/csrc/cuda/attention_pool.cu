// Σ_t softmax(logits)_t x_t over the kept tokens.

#include "tokens.h"

namespace fastproto {
namespace {

template <class Element, int V>
struct Attend : Tokens<Element, V> {
    enum { X, LOGITS, MASK, OUT };
    using Base = Tokens<Element, V>;
    struct Shared {
        float totals[WARPS][Base::WIDTH];
    };

    static DEVICE void run(const Work& work, Shared& shared) {
        const View x = work.view(X), logits = work.view(LOGITS), mask = work.view(MASK);
        const Softmax softmax = Softmax::of<32>(logits, 0, mask);
        float totals[V] = {};
        for (Index first = 0; first < x.rows; first += THREADS) {
            const Index t = Base::token(first, Base::lane());
            const float own = softmax.weight(logits.get(0, t));
            float parts[V] = {};
            Base::read(x, work.tile, first, mask.keeps(t, x.rows), [&](int lane, const float(&values)[V]) {
                const float weight = __shfl_sync(ALL_LANES, own, lane);
                UNROLLED for (int v = 0; v < V; ++v) parts[v] = fmaf(weight, values[v], parts[v]);
            });
            UNROLLED for (int v = 0; v < V; ++v) totals[v] += parts[v];
        }
        UNROLLED for (int v = 0; v < V; ++v) shared.totals[Base::warp()][Base::lane() * V + v] = totals[v];
        __syncthreads();
        if (threadIdx.x >= Base::WIDTH) return;
        float total = 0;
        UNROLLED for (int w = 0; w < WARPS; ++w) total += shared.totals[w][threadIdx.x];
        work.view(OUT).set(0, work.tile * Base::WIDTH + threadIdx.x, total);
    }
};

// The gradient of each weight, a warp to a token.
struct Dots : Defaults {
    enum { X, MASK, GRAD, OUT };

    static DEVICE void run(const Work& work, Shared&) {
        const View x = work.view(X), grad = work.view(GRAD);
        const Index t = work.tile * WARPS + threadIdx.x / 32;
        if (!work.view(MASK).keeps(t, x.rows)) return;
        float total = 0;
        x.typed([&](auto* values) {
            grad.typed([&](auto* grads) {
                _Pragma("unroll 4") for (Index d = threadIdx.x % 32; d < x.columns; d += 32) {
                    total = fmaf(widen(values[x.offset(t, d)]), widen(grads[grad.offset(0, d)]), total);
                }
            });
        });
        total = lanes_sum<32>(total);
        if (threadIdx.x % 32 == 0) work.view(OUT).set(0, t, total);
    }
};

// A batch element's weights and, given their gradients, the gradient of its logits.
struct Weigh : Defaults {
    enum { LOGITS, MASK, DOTS, WEIGHTS, GRAD_LOGITS };
    struct Shared {
        float means[WARPS];
    };

    static DEVICE void run(const Work& work, Shared& shared) {
        const View logits = work.view(LOGITS), mask = work.view(MASK), dots = work.view(DOTS);
        const View weights = work.view(WEIGHTS), out = work.view(GRAD_LOGITS);
        const Softmax softmax = Softmax::of<32>(logits, 0, mask);
        const Index T = logits.columns;
        float mean = 0;
        ROLLED for (Index t = threadIdx.x; t < T; t += THREADS) {
            const bool keep = mask.keeps(t, T);
            const float weight = keep ? softmax.weight(logits.get(0, t)) : 0;
            weights.set(0, t, weight);
            if (dots && keep) mean = fmaf(weight, dots.get(0, t), mean);
        }
        if (!dots) return;
        mean = lanes_sum<32>(mean);
        if (threadIdx.x % 32 == 0) shared.means[threadIdx.x / 32] = mean;
        __syncthreads();
        mean = lanes_sum<WARPS>(shared.means[threadIdx.x % WARPS]);
        ROLLED for (Index t = threadIdx.x; t < T; t += THREADS) {
            out.set(0, t, mask.keeps(t, T) ? weights.get(0, t) * (dots.get(0, t) - mean) : 0);
        }
    }
};

struct Weighted {
    enum { MASK, WEIGHTS, GRAD, OUT };

    template <class T>
    static DEVICE T terms(const Work& work, Index b, Corner corner) {
        const View weights = work.view(WEIGHTS, b);
        T terms = T::of_row(work.view(GRAD, b), corner.column);
        T::each([&](int i, int j) { terms.at[i][j] *= weights.get(0, corner.row + T::row(i)); });
        return terms;
    }
};

}  // namespace

void attention_pool_forward(Call& call) {
    const auto& [x, logits, mask, out] = call.take<4>();
    launch_on_tokens<Attend>(call, {x, logits.row(), mask.row()}, {out.row()});
}

void attention_pool_backward(Call& call) {
    const auto& [x, logits, mask, grad, grad_x, grad_logits] = call.take<6>();
    const Tensor shape = grad.row().resized(0, x.rows()), weights = call.allocate(shape);
    const Tensor dots = grad_logits ? call.allocate(shape) : Tensor();
    const bool summed = grad_logits && grad_logits.count() < shape.count();
    call.launch<Dots>({x, mask.row(), grad.row()}, {dots}, cdiv(x.rows(), WARPS));
    call.launch<Weigh>({logits.row(), mask.row(), dots}, {weights, summed ? dots : grad_logits.row()}, 1);
    if (summed) call.sum(dots, grad_logits.row());
    Spread<Weighted>::launch(call, {mask.row(), weights, grad.row()}, grad_x);
}

}  // namespace fastproto
