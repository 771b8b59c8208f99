// The scheduler's side of each thread's scratch memory; kernels call scratch() in kernel.h.
#pragma once

namespace fastproto {

// Starts a new tile. Says whether the last tile's memory is still in place.
bool rewind_scratch();

// Frees what an unusually large tile took.
void trim_scratch();

}  // namespace fastproto
