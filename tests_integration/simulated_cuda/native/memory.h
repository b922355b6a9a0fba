// The allocators that torch calls: device memory, pinned host memory, and cuBLAS's workspaces.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/StorageImpl.h>

#include <bit>
#include <cstring>

#include "graphs.h"

namespace simulated {

// In shapes-only mode, larger tensors hold no values. A row of float32 logits is smaller.
constexpr size_t MOST_COMPUTED_BYTES = 4 * MiB;
// A result this small reads as zeros where its kernel was skipped, so that checks of scalars can go on.
constexpr size_t MOST_ZEROED_BYTES = 4 * KiB;

// A device address differs from the host's address of the same bytes in one bit. Nothing is mapped there, so host
// code that follows a device pointer crashes, as it does with a card.
inline char* other_address(const void* address) {
  return address ? reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) ^ (1ULL << 46)) : nullptr;
}

inline auto& allocations = *new std::map<const char*, std::shared_ptr<Allocation>>;  // By device address.

inline std::shared_ptr<Allocation> allocation_at(const void* address) {
  std::lock_guard guard(books_lock);
  auto next = allocations.upper_bound(static_cast<const char*>(address));
  if (next == allocations.begin()) return nullptr;
  const auto& [start, allocation] = *std::prev(next);
  return address < start + allocation->size ? allocation : nullptr;
}

inline void free_device_memory(void* address) {
  std::lock_guard guard(books_lock);
  auto allocation = allocations.extract(static_cast<char*>(address)).mapped();
  allocators[allocation->device].give_back(std::exchange(allocation->block, nullptr));
}

inline c10::DataPtr device_memory(size_t size, int device) {
  if (!size) return {nullptr, cuda(device)};
  std::lock_guard guard(books_lock);
  c10::StreamId stream = current_streams[device];
  int64_t pool = capture_of(stream) ? capture_of(stream)->pool : 0;
  Block* block = allocators[device].take(size, stream, pool);
  has_context[device] = true;
  // Fresh floats are NaN, so that reading what was never written shows.
  if (!shapes_only) std::memset(block->bytes, 0xFF, std::min(size, MiB));
  if (shapes_only && size <= MOST_ZEROED_BYTES) std::memset(block->bytes, 0, size);
  char* address = other_address(block->bytes);
  bool has_values = !shapes_only || size <= MOST_COMPUTED_BYTES;
  allocations[address] = std::make_shared<Allocation>(Allocation{block, device, size, pool, has_values});
  return {address, address, &free_device_memory, cuda(device)};
}

inline bool has_values(const void* address) {
  auto allocation = shapes_only ? allocation_at(address) : nullptr;
  return !allocation || allocation->has_values;
}

// A kernel that would have written there was skipped.
inline void forget_values(const void* address) {
  auto allocation = shapes_only ? allocation_at(address) : nullptr;
  if (allocation && allocation->size > MOST_ZEROED_BYTES) allocation->has_values = false;
}

inline void resize_storage(c10::StorageImpl& storage, size_t size) {
  c10::DataPtr moved = device_memory(size, storage.device().index());
  if (size_t kept = std::min(size, storage.nbytes()); kept && has_values(storage.data()))
    std::memcpy(other_address(moved.get()), other_address(storage.data()), kept);
  storage.set_data_ptr_noswap(std::move(moved));
  storage.set_nbytes(size);
}

inline struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override { return device_memory(size, current_device); }
  void copy_data(void* target, const void* source, size_t size) const override {
    std::memcpy(other_address(target), other_address(source), size);
  }
} device_allocator;

// As ATen/core/CachingHostAllocator.h, it rounds up to a power of two and keeps what is freed.
class PinnedAllocator final : public c10::Allocator {
 public:
  int64_t held = 0;
  std::map<const char*, size_t> ranges;  // All pinned memory, with what cudaHostRegister pinned.

  static PinnedAllocator& get() {
    static auto& instance = *new PinnedAllocator;
    return instance;
  }

  c10::DataPtr allocate(size_t request) override {
    if (!request) return {nullptr, c10::Device(c10::kCPU)};
    std::lock_guard guard(books_lock);
    size_t size = std::bit_ceil(request);
    void* bytes;
    if (auto cached = cache_.extract(size)) {
      bytes = cached.mapped();
    } else {
      bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      TORCH_CHECK(bytes != MAP_FAILED, "CUDA error: out of memory");
      ranges[static_cast<char*>(bytes)] = size;
      held += size;
    }
    return {bytes, bytes, &keep, c10::Device(c10::kCPU)};
  }

  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }

  void empty_cache() {
    std::lock_guard guard(books_lock);
    for (auto [size, bytes] : std::exchange(cache_, {})) {
      munmap(bytes, size);
      ranges.erase(static_cast<char*>(bytes));
      held -= size;
    }
  }

  bool holds(const void* address) const {
    std::lock_guard guard(books_lock);
    auto next = ranges.upper_bound(static_cast<const char*>(address));
    return next != ranges.begin() && address < std::prev(next)->first + std::prev(next)->second;
  }

 private:
  std::multimap<size_t, void*> cache_;

  static void keep(void* bytes) {
    std::lock_guard guard(books_lock);
    get().cache_.emplace(get().ranges.at(static_cast<char*>(bytes)), bytes);
  }
};

// cuBLAS has a handle for each live thread, and on Hopper 32 MiB from the caching allocator for each handle and stream
// (ATen/cuda/CublasHandlePool.cpp). A thread that ends leaves its handle to the next.
inline auto& workspaces = *new std::map<std::tuple<int, int, c10::StreamId>, c10::DataPtr>;

class BlasHandle {
 public:
  int number = 0;

  BlasHandle() {
    std::lock_guard guard(books_lock);
    while (!taken().insert(number).second) number++;
  }
  ~BlasHandle() {
    std::lock_guard guard(books_lock);
    taken().erase(number);
  }

 private:
  static std::set<int>& taken() {
    static auto& numbers = *new std::set<int>;
    return numbers;
  }
};

inline void take_workspace(int device) {
  thread_local BlasHandle handle;
  std::lock_guard guard(books_lock);
  c10::DataPtr& workspace = workspaces[{handle.number, device, current_streams[device]}];
  if (!workspace) workspace = device_memory(32 * MiB, device);
}

}  // namespace simulated
