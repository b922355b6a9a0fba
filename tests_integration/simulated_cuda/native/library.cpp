// The calls that native.py makes. Each takes and gives 64-bit integers, and leaves any error in `last_error`.
#include "operators.h"

using namespace simulated;

namespace {

thread_local std::string error_text;

template <class Body>
int64_t guarded(Body&& body) {
  error_text.clear();
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
    } else {
      return (int64_t)body();
    }
  } catch (const c10::Error& error) {
    error_text = error.what_without_backtrace();
  } catch (const std::exception& error) {
    error_text = error.what();
  }
  return 0;
}

template <class Body>
int64_t locked(Body&& body) {
  std::lock_guard guard(books_lock);
  return guarded(body);
}

}  // namespace

extern "C" {

const char* last_error() { return error_text.c_str(); }

// Setting up
int64_t configure(int64_t devices, int64_t is_shapes_only) {
  return guarded([&] {
    TORCH_CHECK(devices <= MOST_DEVICES, "At most ", MOST_DEVICES, " devices can be simulated.");
    device_count = devices;
    shapes_only = is_shapes_only;
  });
}
int64_t install_kernels() { return guarded(register_kernels); }
int64_t install_library(const char* prefix) { return guarded([&] { register_library(prefix); }); }
int64_t set_default_generator(c10::GeneratorImpl* generator) {
  return guarded([&] {
    default_generators[generator->device().index()] =
        at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
  });
}

// Devices and streams
int64_t get_device() { return guarded([] { return current_device; }); }
int64_t set_device(int64_t device) { return guarded([&] { DeviceGuard().setDevice(cuda(device)); }); }
int64_t go_back_to_device(int64_t device) { return guarded([&] { current_device = device; }); }
int64_t is_context_open(int64_t device) { return guarded([&] { return has_context[checked_index(device)].load(); }); }
int64_t get_stream(int64_t device) { return guarded([&] { return current_streams[checked_index(device)]; }); }
int64_t set_stream(int64_t device, int64_t stream) { return guarded([&] { current_streams[device] = stream; }); }
int64_t synchronize() { return guarded([] { DeviceGuard().synchronizeDevice(current_device); }); }
int64_t get_sync_debug_mode() { return guarded([] { return sync_debug_mode; }); }
int64_t set_sync_debug_mode(int64_t mode) { return guarded([&] { sync_debug_mode = mode; }); }

// Memory
int64_t card_bytes() { return guarded([] { return CARD_BYTES; }); }
int64_t get_context_bytes() { return guarded([] { return context_bytes; }); }
int64_t set_context_bytes(int64_t size) { return guarded([&] { context_bytes = size; }); }
int64_t memory_stats(int64_t device) { return guarded([&] { return &allocators[checked_index(device)].stats; }); }
int64_t empty_cache() {
  return locked([] {
    if (!captures.empty()) return;
    for (auto& allocator : allocators) allocator.empty_cache();
  });
}
int64_t clear_workspaces() { return locked([] { workspaces.clear(); }); }
int64_t resize_device_storage(c10::StorageImpl* storage, int64_t size) {
  return guarded([&] { resize_storage(*storage, size); });
}
int64_t host_address(void* address) { return guarded([&] { return other_address(address); }); }
int64_t pinned_bytes() { return locked([] { return PinnedAllocator::get().held; }); }
int64_t empty_pinned_cache() { return guarded([] { PinnedAllocator::get().empty_cache(); }); }
int64_t pin(char* address, int64_t size) { return locked([&] { PinnedAllocator::get().ranges[address] = size; }); }
int64_t unpin(char* address) { return locked([&] { PinnedAllocator::get().ranges.erase(address); }); }

// Graphs
int64_t current_capture() { return guarded([] { return capture_of(current_streams[current_device]); }); }
int64_t graph_begin(int64_t pool, int64_t mode) { return guarded([&] { return begin_capture(pool, CaptureMode(mode)); }); }
int64_t graph_end(Graph* graph) { return guarded([&] { end_capture(graph); }); }
int64_t graph_destroy(Graph* graph) { return guarded([&] { destroy(graph); }); }
int64_t graph_size(Graph* graph) { return locked([&] { return graph->nodes.size(); }); }
int64_t graph_use(Graph* graph, void* address, const char* kernel) {
  return locked([&] {
    if (auto allocation = allocation_at(address)) graph->memory.try_emplace(allocation, kernel);
  });
}
int64_t graph_launch(Graph* graph) {
  return guarded([&] {
    check_replay(*graph);
    note_launch("graph", current_device);
  });
}
int64_t graph_run(Graph* graph, int64_t first, int64_t last) {
  return guarded([&] {
    for (int64_t index = first; index < last && !shapes_only; index++) graph->nodes[index]();
  });
}

// Counts
int64_t count_event(const char* name) { return guarded([&] { count(name); }); }
int64_t count_launch(const char* name) { return guarded([&] { note_launch(name, current_device); }); }
int64_t skipped_write(void* address) { return guarded([&] { forget_values(address); }); }
int64_t counts_as_text() {
  return locked([] {
    thread_local std::string text;
    text.clear();
    for (const auto& [name, number] : counts) text += name + "=" + std::to_string(number) + "\n";
    return text.c_str();
  });
}

}  // extern "C"
