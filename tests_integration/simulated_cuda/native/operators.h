// Giving torch's operators their CUDA kernels. Those that only allocate or make views launch nothing.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/copy_native.h>
#include <c10/core/DeviceGuard.h>

#include "kernel.h"

namespace simulated {

// The arguments end with dtype, layout, device and pin_memory, and for `empty` with a memory format.
inline void empty(const c10::OperatorHandle& op, Stack* stack) {
  Stack arguments = torch::jit::pop(*stack, 6);
  bool is_strided = op.schema().name() == "aten::empty_strided";
  auto dtype = c10::dtype_or_default(arguments[1 + is_strided].toOptional<c10::ScalarType>());
  c10::DeviceGuard guard(cuda(checked_index(arguments[3 + is_strided].toDevice().index())));
  c10::DispatchKeySet keys(DispatchKey::CUDA);
  auto sizes = arguments[0].toIntVector();
  if (is_strided) {
    auto strides = arguments[1].toIntVector();
    stack->emplace_back(Tensor(at::detail::empty_strided_generic(sizes, strides, &device_allocator, keys, dtype)));
  } else {
    auto format = arguments[5].toOptional<c10::MemoryFormat>();
    stack->emplace_back(Tensor(at::detail::empty_generic(sizes, &device_allocator, keys, dtype, format)));
  }
}

// The CPU's kernel reads no bytes, so it serves as it is.
inline void view(const c10::OperatorHandle& op, Stack* stack) { op.callBoxedForDispatchKey(DispatchKey::CPU, *stack); }

inline void resize(const c10::OperatorHandle& op, Stack* stack) {
  const Tensor& tensor = torch::jit::peek(*stack, 0, 3).toTensor();
  int64_t count = c10::multiply_integers(torch::jit::peek(*stack, 1, 3).toIntVector());
  size_t size = count ? (count + tensor.storage_offset()) * tensor.itemsize() : 0;
  if (size > tensor.storage().nbytes()) resize_storage(*tensor.storage().unsafeGetStorageImpl(), size);
  view(op, stack);
}

inline void set(const c10::OperatorHandle& op, Stack* stack) {
  if (op.schema().arguments().size() > 1) return view(op, stack);
  const Tensor& tensor = stack->back().toTensor();
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(device_storage(0, tensor.device().index()));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({0});
}

// All work is done at once, so no memory has to wait for a stream.
inline void record_stream(const c10::OperatorHandle&, Stack* stack) { torch::jit::drop(*stack, 2); }

// In shapes-only mode, the weights' way to the device through pinned memory is skipped too.
inline void copy_on_host(const c10::OperatorHandle&, Stack* stack) {
  Stack arguments = torch::jit::pop(*stack, 3);
  Tensor target = arguments[0].toTensor();
  bool is_skipped = target.nbytes() > MOST_ZEROED_BYTES && PinnedAllocator::get().holds(address_of(target));
  if (!is_skipped) at::native::copy_(target, arguments[1].toTensor(), arguments[2].toBool());
  stack->emplace_back(target);
}

template <c10::KernelFunction::BoxedKernelFunction* function>
c10::KernelFunction boxed() {
  return c10::KernelFunction::makeFromBoxedFunction<function>();
}

inline void add_kernel(const c10::OperatorName& name, DispatchKey key, c10::KernelFunction kernel) {
  auto handle = c10::Dispatcher::singleton().registerImpl(name, key, kernel, std::nullopt, nullptr, "simulated CUDA");
  new c10::RegistrationHandleRAII(std::move(handle));  // It stays for good.
}

inline void add_cpu_backed_kernel(const c10::OperatorHandle& op) {
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(op));
  add_kernel(op.operator_name(), DispatchKey::CUDA, kernel);
}

// Another library's operators run their CPU kernels too.
inline void register_library(const std::string& prefix) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames())
    if (name.name.starts_with(prefix)) add_cpu_backed_kernel(*dispatcher.findSchema(name));
}

inline void register_kernels() {
  const std::map<std::string, c10::KernelFunction> special = {
      {"aten::empty", boxed<empty>()},       {"aten::empty_strided", boxed<empty>()},
      {"aten::resize_", boxed<resize>()},    {"aten::set_", boxed<set>()},
      {"aten::as_strided", boxed<view>()},   {"aten::view", boxed<view>()},
      {"aten::unfold", boxed<view>()},       {"aten::_reshape_alias", boxed<view>()},
      {"aten::view_as_real", boxed<view>()}, {"aten::view_as_complex", boxed<view>()},
      {"aten::is_set_to", boxed<view>()},    {"aten::record_stream", boxed<record_stream>()},
  };
  // They have one kernel for all devices, which chooses by the device inside.
  const Names choosing = {"aten::copy_", "aten::convolution", "aten::convolution_backward", "aten::_grouped_mm"};

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    bool is_on_cpu = op->hasKernelForDispatchKey(DispatchKey::CPU);
    if (special.contains(name.name)) {
      if (is_on_cpu || name.name == "aten::record_stream") add_kernel(name, DispatchKey::CUDA, special.at(name.name));
    } else if (is_on_cpu || choosing.contains(name.name) || STAND_INS.contains(c10::toString(name))) {
      add_cpu_backed_kernel(*op);
    }
  }
  if (shapes_only) add_kernel({"aten::copy_", ""}, DispatchKey::CPU, boxed<copy_on_host>());
  c10::SetAllocator(c10::kCUDA, &device_allocator);
}

}  // namespace simulated
