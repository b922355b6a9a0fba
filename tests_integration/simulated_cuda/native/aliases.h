// A device tensor seen as a CPU or a meta tensor, and the other way round.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>
#include <c10/core/CPUAllocator.h>

#include "memory.h"

namespace simulated {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using Stack = torch::jit::Stack;

inline Tensor with_storage(const Tensor& layout, c10::Storage storage, DispatchKey key) {
  auto made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), layout.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes(), layout.strides(), layout.storage_offset());
  made._set_conj(layout.is_conj());
  made._set_neg(layout.is_neg());
  return made;
}

inline const void* address_of(const Tensor& tensor) { return tensor.storage().data(); }

// It has the same bytes and does not own them, so it keeps no device memory alive.
inline Tensor host_alias(const Tensor& tensor) {
  c10::DataPtr bytes(other_address(address_of(tensor)), c10::Device(c10::kCPU));
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(bytes), c10::GetCPUAllocator(), true);
  return with_storage(tensor, std::move(storage), DispatchKey::CPU);
}

inline Tensor meta_alias(const Tensor& tensor) {
  c10::DataPtr nothing(nullptr, c10::Device(c10::kMeta));
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(nothing), c10::GetAllocator(c10::kMeta), true);
  return with_storage(tensor, std::move(storage), DispatchKey::Meta);
}

inline c10::Storage device_storage(size_t size, int device) {
  return c10::Storage({}, size, device_memory(size, device), &device_allocator, true);
}

// Gives the device tensor the values of a CPU one of the same layout. A meta one has none to give.
inline void fill_storage(const Tensor& target, const Tensor& source) {
  if (source.is_meta()) return forget_values(address_of(target));
  if (source.storage().nbytes() && has_values(address_of(target)))
    std::memcpy(other_address(address_of(target)), address_of(source), source.storage().nbytes());
}

template <class Function>
IValue map_tensors(const IValue& value, Function&& function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

template <class Function>
void visit_tensors(const IValue& value, Function&& function) {
  if (value.isTensor() && value.toTensor().defined()) function(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef()) visit_tensors(item, function);
}

}  // namespace simulated
