#include "runtime/scratch.h"

#include <memory>
#include <vector>

#include "runtime/kernel.h"

namespace fastproto {
namespace {

constexpr size_t USUAL_BYTES = 2 << 20;
// Matrices of one shape would often lie a multiple of 4 KiB apart, and loads from both would then collide in L1.
constexpr size_t STAGGER = 7 * CACHE_LINE;

// A bump allocator. A tile that outgrows the newest block opens a larger one; the older ones go when it ends.
struct Arena {
  std::vector<std::unique_ptr<char[]>> blocks;
  char* start = nullptr;
  size_t capacity = 0, used = 0;
};

thread_local Arena arena;

}  // namespace

void* scratch(size_t bytes) {
  Arena& own = arena;
  bytes = round_up(bytes, CACHE_LINE) + STAGGER;
  if (own.used + bytes > own.capacity) {
    const size_t capacity = max(USUAL_BYTES, 2 * (own.used + bytes));
    own.blocks.push_back(std::unique_ptr<char[]>(new char[capacity + CACHE_LINE]));
    char* block = own.blocks.back().get();
    own.start = block + (-reinterpret_cast<uintptr_t>(block) & (CACHE_LINE - 1));
    own.capacity = capacity;
    own.used = 0;
  }
  own.used += bytes;
  return own.start + own.used - bytes;
}

bool rewind_scratch() {
  Arena& own = arena;
  own.used = 0;
  if (own.blocks.size() <= 1) return true;
  own.blocks.erase(own.blocks.begin(), own.blocks.end() - 1);
  return false;
}

void trim_scratch() {
  if (arena.capacity > 8 * USUAL_BYTES) arena = Arena();
}

}  // namespace fastproto
