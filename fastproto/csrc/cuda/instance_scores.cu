// Σ_d tanh(q_d s_nkd), with the N × K shots numbered as one list.

#include "pairwise.h"

namespace fastproto {
namespace {

struct Tanh {
    static constexpr Factors FACTORS = Factors::NONE;
    static constexpr float SCALE = 1;
    static DEVICE float add(float sum, float a, float b, float) { return sum + tanhf(a * b); }
    static DEVICE float slope(float a, float b) { return tanh_slope(a * b) * b; }
};

}  // namespace

void instance_scores_forward(Call& call) {
    const auto& [query, support, out] = call.take<3>();
    launch_pairwise<PairSums, Tanh>(call, {query, call.merged(support, 1), Tensor()}, out.merged(0));
}

void instance_scores_backward(Call& call) {
    const auto& [query, support, grad, grad_query, grad_support] = call.take<5>();
    const Tensor shots = call.merged(support, 1), pairs = call.merged(grad, 0);
    pair_gradient<Tanh>(call, query, shots, Tensor(), pairs, grad_query);
    pair_gradient<Tanh>(call, shots, query, Tensor(), pairs.transposed(), grad_support.merged(1));
}

}  // namespace fastproto
