// What every part shares: the settings, each thread's device and stream, and the counts.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/Exception.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <string>

namespace simulated {

constexpr size_t KiB = 1024, MiB = 1024 * KiB;
constexpr int MOST_DEVICES = 4;

inline int device_count = 1;
inline bool shapes_only = false;

// The driver's own memory on a device is taken when its context is opened.
inline std::array<std::atomic<bool>, MOST_DEVICES> has_context{};

// As in CUDA, a new thread starts on device 0 and on its default stream.
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local std::array<c10::StreamId, MOST_DEVICES> current_streams{};

inline c10::Device cuda(int index) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)}; }

// -1 stands for the current device.
inline int checked_index(int index) {
  TORCH_CHECK(index < device_count, "CUDA error: invalid device ordinal");
  return index < 0 ? current_device : index;
}

// Guards all the books. Globals that hold memory are never destroyed, as tensors may outlive them.
inline std::recursive_mutex& books_lock = *new std::recursive_mutex;
inline auto& counts = *new std::map<std::string, int64_t>;

inline void count(const std::string& name) {
  std::lock_guard guard(books_lock);
  counts[name]++;
}

}  // namespace simulated
