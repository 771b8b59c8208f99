// Σ_d z_nd (q_d − c_nd)², from the differences themselves.

#include "pairwise.h"

namespace fastproto {
namespace {

template <Factors WHOSE>
struct Square {
    static constexpr Factors FACTORS = WHOSE;
    static constexpr float SCALE = 2;
    static DEVICE float add(float sum, float a, float b, float z) { return fmaf(z * (a - b), a - b, sum); }
    static DEVICE float slope(float a, float b) { return a - b; }
};

struct ByScores {
    static constexpr Factors FACTORS = Factors::NONE;
    static constexpr float SCALE = 1;
    static DEVICE float slope(float a, float b) { return (a - b) * (a - b); }
};

}  // namespace

void weighted_sqdist_forward(Call& call) {
    const auto& [query, prototypes, scores, out] = call.take<4>();
    if (scores) launch_pairwise<PairSums, Square<Factors::OTHER>>(call, {query, prototypes, scores}, out);
    else launch_pairwise<PairSums, Square<Factors::NONE>>(call, {query, prototypes, scores}, out);
}

void weighted_sqdist_backward(Call& call) {
    const auto& [query, prototypes, scores, grad, grad_query, grad_prototypes, grad_scores] = call.take<7>();
    if (scores) {
        pair_gradient<Square<Factors::OTHER>>(call, query, prototypes, scores, grad, grad_query);
        pair_gradient<Square<Factors::OWN>>(call, prototypes, query, scores, grad.transposed(), grad_prototypes);
        pair_gradient<ByScores>(call, prototypes, query, scores, grad.transposed(), grad_scores);
    } else {
        pair_gradient<Square<Factors::NONE>>(call, query, prototypes, scores, grad, grad_query);
        pair_gradient<Square<Factors::NONE>>(call, prototypes, query, scores, grad.transposed(), grad_prototypes);
    }
}

}  // namespace fastproto
