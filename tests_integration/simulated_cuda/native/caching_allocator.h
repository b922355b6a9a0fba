// A model of PyTorch's caching allocator, with its default settings (c10/cuda/CUDACachingAllocator.cpp).
#pragma once

#include <sys/mman.h>

#include <set>
#include <tuple>

#include "state.h"

namespace simulated {

constexpr int64_t CARD_BYTES = 81559 * MiB;  // An H100's.
inline int64_t context_bytes = 534 * MiB;    // What the driver and its libraries hold beside the allocator.

// A freed block serves only later requests of the same size class, stream and graph pool.
struct PoolKey {
  bool is_small;
  c10::StreamId stream;
  int64_t graph_pool;  // 0 outside a capture.
  auto operator<=>(const PoolKey&) const = default;
};

// A piece of a segment, which is what one cudaMalloc gave.
struct Block {
  size_t size;
  int64_t segment;
  char* bytes;
  PoolKey pool;
  bool is_used = false;
  Block *before = nullptr, *after = nullptr;
};

// Python reads this as a ctypes structure.
struct MemoryStats {
  int64_t allocated = 0, peak_allocated = 0, reserved = 0, peak_reserved = 0;
  int64_t limit = CARD_BYTES, retries = 0, segments = 0;
};

// The graphs that use each pool. The segments of a pool stay while it has any.
inline auto& graphs_of_pool = *new std::map<int64_t, int>;

inline bool is_pool_live(int64_t graph_pool) { return graphs_of_pool.contains(graph_pool); }

// Callers hold `books_lock`.
class CachingAllocator {
 public:
  MemoryStats stats;

  Block* take(size_t size, c10::StreamId stream, int64_t graph_pool) {
    size = round_up(size, 512);
    PoolKey pool{size <= MiB, stream, graph_pool};
    Block* block = best_fit(size, pool);
    if (!block) block = new_segment(size, pool);
    size_t rest = block->size - size;
    if (pool.is_small ? rest >= 512 : rest > MiB) split(block, size);
    block->is_used = true;
    stats.allocated += block->size;
    stats.peak_allocated = std::max(stats.peak_allocated, stats.allocated);
    return block;
  }

  void give_back(Block* block) {
    stats.allocated -= block->size;
    block->is_used = false;
    FreeBlocks& free = free_[block->pool];
    if (block->after && !block->after->is_used) {
      free.erase(block->after);
      absorb_next(block);
    }
    if (block->before && !block->before->is_used) {
      block = block->before;
      free.erase(block);
      absorb_next(block);
    }
    free.insert(block);
  }

  // Only a segment that is wholly free can go back to the driver.
  void empty_cache() {
    for (auto& [pool, free] : free_) {
      if (is_pool_live(pool.graph_pool)) continue;
      for (auto next = free.begin(); next != free.end();) {
        Block* block = *next;
        if (block->before || block->after) {
          ++next;
          continue;
        }
        next = free.erase(next);
        munmap(block->bytes, block->size);
        stats.reserved -= block->size;
        delete block;
      }
    }
  }

 private:
  // Segments are ordered by age and not by address, so that a run repeats.
  struct SmallestFirst {
    bool operator()(const Block* a, const Block* b) const {
      return std::tie(a->size, a->segment, a->bytes) < std::tie(b->size, b->segment, b->bytes);
    }
  };
  using FreeBlocks = std::set<Block*, SmallestFirst>;
  std::map<PoolKey, FreeBlocks> free_;

  static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

  Block* best_fit(size_t size, const PoolKey& pool) {
    FreeBlocks& free = free_[pool];
    Block wanted{size, 0, nullptr, pool};
    auto found = free.lower_bound(&wanted);
    return found == free.end() ? nullptr : free.extract(found).value();
  }

  Block* new_segment(size_t request, const PoolKey& pool) {
    int64_t size = pool.is_small ? 2 * MiB : request < 10 * MiB ? 20 * MiB : round_up(request, 2 * MiB);
    int64_t limit = std::min(stats.limit, CARD_BYTES - context_bytes);
    if (stats.reserved + size > limit && !pool.graph_pool) {  // Nothing may be freed during a capture.
      empty_cache();
      stats.retries++;
    }
    TORCH_CHECK_WITH(OutOfMemoryError, stats.reserved + size <= limit, "CUDA out of memory. Tried to allocate ",
                     size / MiB, " MiB. Of ", limit / MiB, " MiB allowed, ", stats.allocated / MiB,
                     " are allocated and ", stats.reserved / MiB, " are reserved.");
    // A page costs the host nothing until it is written.
    void* bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(bytes != MAP_FAILED, "The host refused to map ", size / MiB, " MiB for the simulated device.");
    stats.reserved += size;
    stats.peak_reserved = std::max(stats.peak_reserved, stats.reserved);
    return new Block{static_cast<size_t>(size), ++stats.segments, static_cast<char*>(bytes), pool};
  }

  void split(Block* block, size_t size) {
    auto* rest = new Block{block->size - size, block->segment, block->bytes + size, block->pool};
    rest->before = block;
    rest->after = block->after;
    if (rest->after) rest->after->before = rest;
    block->after = rest;
    block->size = size;
    free_[block->pool].insert(rest);
  }

  static void absorb_next(Block* block) {
    Block* next = block->after;
    block->size += next->size;
    block->after = next->after;
    if (block->after) block->after->before = block;
    delete next;
  }
};

inline auto& allocators = *new std::array<CachingAllocator, MOST_DEVICES>;

}  // namespace simulated
