// CUDA graphs: which streams are being captured, what a graph holds, and what may not happen meanwhile.
#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "caching_allocator.h"

namespace simulated {

// One tensor's device memory. A graph keeps this record after the memory is freed.
struct Allocation {
  Block* block;  // Null once it is freed.
  int device;
  size_t size;
  int64_t graph_pool;
  bool has_values;  // False only in shapes-only mode.
};

enum class CaptureMode { Global, ThreadLocal, Relaxed };

struct Graph {
  int64_t pool;
  CaptureMode mode;
  c10::StreamId stream;
  std::thread::id thread = std::this_thread::get_id();
  bool is_invalidated = false;
  std::vector<std::function<void()>> nodes;
  std::map<std::shared_ptr<Allocation>, std::string> memory;  // Each with the first kernel that uses it.
};

// Only default streams have the same id on two devices, and they are never captured.
inline auto& captures = *new std::map<c10::StreamId, Graph*>;

inline Graph* capture_of(c10::StreamId stream) {
  std::lock_guard guard(books_lock);
  auto found = captures.find(stream);
  return found == captures.end() ? nullptr : found->second;
}

inline int sync_debug_mode = 0;  // As in torch.cuda.set_sync_debug_mode: 1 warns, and 2 raises.

// The host waits for a stream. `awaited` is that stream's capture, if it has one.
inline void host_wait(const std::string& cause, Graph* awaited) {
  std::lock_guard guard(books_lock);
  count("wait:" + cause);
  for (auto& [stream, graph] : captures) {
    bool is_own_thread = graph->thread == std::this_thread::get_id();
    if (graph == awaited || graph->mode == CaptureMode::Global ||
        (graph->mode == CaptureMode::ThreadLocal && is_own_thread)) {
      graph->is_invalidated = true;
      TORCH_CHECK(false, "CUDA error: operation not permitted when stream is capturing (the host waits for ", cause, ")");
    }
  }
  TORCH_CHECK(sync_debug_mode < 2, "called a synchronizing CUDA operation (", cause, ")");
  if (sync_debug_mode) TORCH_WARN("called a synchronizing CUDA operation (", cause, ")");
}

inline Graph* begin_capture(int64_t pool, CaptureMode mode) {
  std::lock_guard guard(books_lock);
  c10::StreamId stream = current_streams[current_device];
  TORCH_CHECK(stream, "CUDA graphs must be captured on a non-default stream.");
  TORCH_CHECK(!capture_of(stream), "CUDA error: operation not permitted when stream is capturing (a second capture)");
  graphs_of_pool[pool]++;
  return captures[stream] = new Graph{pool, mode, stream};
}

inline void stop_capturing(Graph* graph) {
  std::erase_if(captures, [&](const auto& entry) { return entry.second == graph; });
}

inline void end_capture(Graph* graph) {
  std::lock_guard guard(books_lock);
  TORCH_CHECK(graph->stream == current_streams[current_device], "Capture must end on the same stream it began on.");
  stop_capturing(graph);
  TORCH_CHECK(!graph->is_invalidated, "CUDA error: operation failed due to a previous error during capture");
}

inline void destroy(Graph* graph) {
  {
    std::lock_guard guard(books_lock);
    stop_capturing(graph);
    if (!--graphs_of_pool[graph->pool]) graphs_of_pool.erase(graph->pool);
  }
  delete graph;
}

// A card would use whatever lies at a freed address, and say nothing. Here that is an error.
inline void check_replay(const Graph& graph) {
  std::lock_guard guard(books_lock);
  TORCH_CHECK(!capture_of(current_streams[current_device]), "A graph cannot be replayed during a capture.");
  for (const auto& [allocation, kernel] : graph.memory)
    TORCH_CHECK(allocation->block || is_pool_live(allocation->graph_pool), "The graph has a stale address: its `",
                kernel, "` uses ", allocation->size, " bytes that were freed after they were captured.");
}

}  // namespace simulated
