// The table of kernels. This file is compiled once for each instruction set.
#include "ops/attended_sqdist.h"
#include "ops/attention_pool.h"
#include "layers/bd_cspn.h"
#include "layers/bilstm_pool.h"
#include "ops/class_scores.h"
#include "ops/class_scores_backward.h"
#include "ops/conv_max_pool.h"
#include "ops/cross_attention.h"
#include "ops/emd.h"
#include "layers/feature_scores.h"
#include "ops/fma_loop.h"
#include "search/hull_bounds.h"
#include "ops/instance_scores.h"
#include "layers/laplacian_shot.h"
#include "ops/masked_pool.h"
#include "layers/match_tokens.h"
#include "ops/maxsim.h"
#include "ops/maxsim_backward.h"
#include "ops/merge_attention.h"
#include "ops/multi_cross_scores.h"
#include "search/nearest_means.h"
#include "search/nearest_prototypes.h"
#include "layers/projected_squares.h"
#include "layers/pt_map.h"
#include "ops/segment_pool.h"
#include "ops/segment_sums.h"
#include "ops/sort_rows.h"
#include "layers/subspace.h"
#include "layers/tim.h"
#include "ops/weighted_sqdist.h"
#include "layers/whiten.h"
#include "ops/whole_attention.h"
#include "layers/word_attention.h"

namespace fastproto::ISA {

// Constant-initialised: no code of an instruction set runs before the CPU is known to have it.
constexpr Kernel KERNELS[] = {
    masked_pool::FORWARD,
    masked_pool::BACKWARD,
    weighted_sqdist::FORWARD,
    weighted_sqdist::BACKWARD,
    instance_scores::FORWARD,
    instance_scores::BACKWARD,
    attended_sqdist::FORWARD,
    attended_sqdist::BACKWARD,
    attention_pool::FORWARD,
    attention_pool::BACKWARD,
    cross_attention::FORWARD,
    cross_attention::BACKWARD,
    cross_attention::PIECE,
    cross_attention::STATISTICS,
    cross_attention::GRADIENTS,
    merge_attention::KERNEL,
    whole_attention::FORWARD,
    whole_attention::BACKWARD,
    multi_cross_scores::FORWARD,
    multi_cross_scores::BACKWARD,
    conv_max_pool::FORWARD,
    conv_max_pool::BACKWARD,
    class_scores::BEST,
    class_scores::BEST_QUERY_GRADIENT,
    class_scores::BEST_SHOT_GRADIENT,
    class_scores::LOGSUMEXP,
    class_scores::LOGSUMEXP_GRADIENTS,
    maxsim::FORWARD,
    maxsim::QUERY_GRADIENT,
    maxsim::SUPPORT_GRADIENT,
    segment_pool::MAXIMA,
    segment_pool::SUMS,
    segment_pool::BACKWARD,
    segment_sums::FORWARD,
    segment_sums::BACKWARD,
    sort_rows::KERNEL,
    emd::KERNEL,
    feature_scores::FORWARD,
    feature_scores::BACKWARD,
    word_attention::FORWARD,
    word_attention::BACKWARD,
    match_tokens::FORWARD,
    match_tokens::BACKWARD,
    bilstm_pool::FORWARD,
    bilstm_pool::BACKWARD,
    subspace::FACTORS,
    subspace::LOGITS,
    whiten::BY_SHOTS,
    whiten::BY_FEATURES,
    nearest_prototypes::FORWARD,
    nearest_prototypes::QUANTISED,
    nearest_means::KERNEL,
    quantise::KERNEL,
    hull_bounds::FORWARD,
    projected_squares::FORWARD,
    projected_squares::BACKWARD,
    bd_cspn::FORWARD,
    laplacian_shot::FORWARD,
    pt_map::FORWARD,
    tim::FORWARD,
    fma_loop::KERNEL,
};

extern const Library LIBRARY = {KERNELS, sizeof KERNELS / sizeof *KERNELS, store_row<float>, store_row<double>};

}  // namespace fastproto::ISA
