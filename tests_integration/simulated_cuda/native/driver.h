// What torch asks of a CUDA build: devices, streams, events and generators. All work is done at once, in order.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "memory.h"

namespace simulated {

// A CUDA generator that draws from a CPU one of its own.
struct DeviceGenerator final : c10::GeneratorImpl {
  at::Generator inner = at::detail::createCPUGenerator();

  explicit DeviceGenerator(int device) : GeneratorImpl(cuda(device), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  static c10::DeviceType device_type() { return c10::kCUDA; }
  void set_current_seed(uint64_t seed) override { inner.set_current_seed(seed); }
  uint64_t current_seed() const override { return inner.current_seed(); }
  uint64_t seed() override { return inner.seed(); }
  void set_offset(uint64_t) override { TORCH_CHECK(false, "The simulated device's generator has no offset."); }
  uint64_t get_offset() const override { TORCH_CHECK(false, "The simulated device's generator has no offset."); }
  void set_state(const c10::TensorImpl& state) override { inner.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return inner.unsafeGetGeneratorImpl()->get_state(); }
  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator(device().index());
    copy->inner = inner.clone();
    return copy;
  }
};

inline auto& default_generators = *new std::array<at::Generator, MOST_DEVICES>;  // Python makes them.

inline at::Generator host_generator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<DeviceGenerator>()->inner;
}

struct Event {
  c10::StreamId stream;
  Graph* capture;  // Only compared, as the capture may be over.
  std::chrono::steady_clock::time_point time;

  Graph* running_capture() const { return capture_of(stream) == capture ? capture : nullptr; }
};

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return cuda(current_device); }

  // Setting a device opens its context. A guard that only goes back to one does not.
  void setDevice(Device device) const override {
    int index = checked_index(device.index());
    if (index != current_device) has_context[index] = true;
    current_device = index;
  }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = device.index(); }
  Device exchangeDevice(Device device) const override {
    Device earlier = getDevice();
    setDevice(device);
    return earlier;
  }

  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, cuda(checked_index(device.index())), id);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getStream(Device device) const override {
    return stream(device, current_streams[checked_index(device.index())]);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  // As in torch, each device has 32 streams of each priority, which are handed out in turn.
  Stream getNewStream(Device device, int priority) const override {
    static std::array<std::atomic<int>, 2 * MOST_DEVICES> made{};
    int kind = 2 * checked_index(device.index()) + (priority < 0);
    return stream(device, 1 + 32 * kind + made[kind]++ % 32);
  }
  Stream getStreamFromGlobalPool(Device device, bool is_urgent) const override {
    return getNewStream(device, -is_urgent);
  }
  bool isStreamCapturing(const Stream& stream) const override { return capture_of(stream.id()); }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream& stream) const override { host_wait("a stream", capture_of(stream.id())); }
  void synchronizeDevice(const c10::DeviceIndex) const override {
    std::lock_guard guard(books_lock);
    host_wait("the device", captures.empty() ? nullptr : captures.begin()->second);
  }

  void record(void** event, const Stream& stream, const c10::DeviceIndex, const c10::EventFlag) const override {
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {stream.id(), capture_of(stream.id()), std::chrono::steady_clock::now()};
  }
  // A stream that waits for a captured one joins its capture.
  void block(void* event, const Stream& stream) const override {
    std::lock_guard guard(books_lock);
    if (Graph* graph = event ? static_cast<Event*>(event)->running_capture() : nullptr) {
      TORCH_CHECK(stream.id(), "CUDA error: operation would make the legacy stream depend on a capturing stream");
      captures[stream.id()] = graph;
    }
  }
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void* event) const override {
    if (event) host_wait("an event", static_cast<Event*>(event)->running_capture());
  }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  // This is the host's time, which only lets a benchmark's code run.
  double elapsedTime(void* start, void* end, const c10::DeviceIndex) const override {
    auto span = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(span).count();
  }
};

}  // namespace simulated

C10_REGISTER_GUARD_IMPL(CUDA, simulated::DeviceGuard);

// torch looks its hooks up once, so this library must be loaded before `import torch`.
namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex device) const override { return simulated::has_context[device]; }
  int getNumGPUs() const override { return simulated::device_count; }
  DeviceIndex deviceCount() const override { return simulated::device_count; }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  DeviceIndex current_device() const override { return simulated::current_device; }
  Allocator* getCUDADeviceAllocator() const override { return &simulated::device_allocator; }
  Allocator* getPinnedMemoryAllocator() const override { return &simulated::PinnedAllocator::get(); }
  bool isPinnedPtr(const void* address) const override { return simulated::PinnedAllocator::get().holds(address); }
  const Generator& getDefaultGenerator(DeviceIndex device) const override {
    return simulated::default_generators[simulated::checked_index(device)];
  }
  Generator getNewGenerator(DeviceIndex device) const override {
    return make_generator<simulated::DeviceGenerator>(simulated::checked_index(device));
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at
