// Reads a sentence's kept tokens at the speed of memory, and writes their gradients.
//
// A block takes 32 · V features, V to a lane. Its warps take the tokens in turn, and never read a masked one.
#pragma once

#include "launch.h"
#include "tile.h"

namespace fastproto {

template <class Element, int V>
struct Tokens : Defaults {
    static constexpr int WIDTH = 32 * V, IN_FLIGHT = 4, RESIDENT = 4;
    struct alignas(sizeof(Element) * V) Pack {
        Element at[V];
    };

    static DEVICE int warp() { return threadIdx.x / 32; }
    static DEVICE int lane() { return threadIdx.x % 32; }

    // Of THREADS tokens from `first`, the one that a lane of this warp looks after.
    static DEVICE Index token(Index first, int lane) { return first + lane * WARPS + warp(); }

    // Calls use(lane, values) for each lane whose token is kept, in order, with this lane's features of that token.
    template <class Use>
    static DEVICE void read(const View& x, Index tile, Index first, bool keep, Use use) {
        const Index d = tile * WIDTH + lane() * V;
        for (unsigned kept = __ballot_sync(ALL_LANES, keep); kept;) {
            Pack packs[IN_FLIGHT] = {};
            int lanes[IN_FLIGHT];
            UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) {
                lanes[i] = __ffs(kept) - 1, kept &= kept - 1;
                if (lanes[i] < 0 || d >= x.columns) continue;
                const Element* start = reinterpret_cast<Element*>(x.data) + x.offset(token(first, lanes[i]), d);
                packs[i] = *reinterpret_cast<const Pack*>(start);
            }
            UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) {
                float values[V];
                UNROLLED for (int v = 0; v < V; ++v) values[v] = widen(packs[i].at[v]);
                if (lanes[i] >= 0) use(lanes[i], values);
            }
        }
    }
};

// Whether every run of V features is dense and aligned.
inline bool packs(const Tensor& x, int V) {
    bool aligned = reinterpret_cast<uintptr_t>(x.data) % (V * bytes_of(x.dtype)) == 0;
    for (int i = 1; i < Tensor::RANK; ++i) aligned = aligned && (x.size[i] == 1 || x.stride[i] % V == 0);
    return aligned && x.stride[0] == 1 && x.columns() % V == 0;
}

template <template <class, int> class Kernel, class Element>
void launch_packed(Call& call, Tensors inputs, Tensors outputs) {
    const Tensor& x = *inputs.begin();
    if (packs(x, 4)) call.launch<Kernel<Element, 4>>(inputs, outputs, cdiv(x.columns(), 128));
    else if (packs(x, 2)) call.launch<Kernel<Element, 2>>(inputs, outputs, cdiv(x.columns(), 64));
    else call.launch<Kernel<Element, 1>>(inputs, outputs, cdiv(x.columns(), 32));
}

// Launches the kernel for the type of the first input, and the widest loads that it allows.
template <template <class, int> class Kernel>
void launch_on_tokens(Call& call, Tensors inputs, Tensors outputs) {
    const DType dtype = inputs.begin()->dtype;
    if (dtype == DType::F32) launch_packed<Kernel, float>(call, inputs, outputs);
    else if (dtype == DType::F16) launch_packed<Kernel, __half>(call, inputs, outputs);
    else launch_packed<Kernel, __nv_bfloat16>(call, inputs, outputs);
}

// The tokens' gradient. Source::terms(work, b, corner) gives a tile of it, of which the kept tokens count.
template <class Source>
struct Spread : Defaults {
    using T = Tile<4, 4>;
    static constexpr Index LEAST_STEPS = 8;
    static constexpr int RESIDENT = 3;

    static DEVICE void run(const Work& work, Shared&) {
        const View out = work.view(Source::OUT);
        const Corner corner = Corner::of<T>(work.tile, out.columns);
        if (corner.row + T::row(0) >= out.rows) return;
        T total;
        for (Index b = work.first; b < work.last; ++b) {
            const View mask = work.view(Source::MASK, b);
            const T terms = Source::template terms<T>(work, b, corner);
            T::each([&](int i, int j) {
                if (mask.keeps(corner.row + T::row(i), out.rows)) total.at[i][j] += terms.at[i][j];
            });
        }
        total.store(out, corner.row, corner.column);
    }

    static void launch(Call& call, Tensors inputs, const Tensor& out) {
        call.launch<Spread>(inputs, {out}, tiles_of<T>(out.rows(), out.columns()));
    }
};

}  // namespace fastproto
