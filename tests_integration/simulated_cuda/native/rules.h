// What a CUDA kernel asks of its arguments, and which kernels make the host wait.
#pragma once

#include <ATen/core/function_schema.h>

#include "aliases.h"

namespace simulated {

using Names = std::set<std::string>;

// They give a value to the host, or have a result whose size depends on values.
inline const Names WAITING = {"_local_scalar_dense", "equal",    "nonzero",    "masked_select",     "bincount",
                              "_unique",             "_unique2", "unique_dim", "unique_consecutive"};
inline const Names INDEXING = {"index", "_index_put_impl_"};
inline const Names CUBLAS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "mv", "addmv", "addmv_", "dot"};

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

inline bool may_be_on_host(const std::string& name, const c10::Argument& argument, const Tensor& tensor) {
  if (name == "copy_") return true;
  if (INDEXING.contains(name) && argument.name() != "values") return argument.name() == "indices";
  // attention.py passes this mask where a card's kernel needs none.
  if (name.starts_with("_scaled_dot_product_flash_attention_for_cpu")) return argument.name() == "attn_mask";
  return tensor.dim() == 0 && !is_written(argument);
}

// The device that the kernel runs on. Raises as CUDA does where the arguments lie on several.
inline int common_device(const std::string& name, const c10::FunctionSchema& schema, const Stack& arguments) {
  std::optional<c10::Device> device;
  for (const IValue& argument : arguments)
    visit_tensors(argument, [&](const Tensor& tensor) {
      if (tensor.is_cuda() && !device) device = tensor.device();
    });
  for (size_t index = 0; index < arguments.size(); index++) {
    if (arguments[index].isDevice() && !device) device = arguments[index].toDevice();
    visit_tensors(arguments[index], [&](const Tensor& tensor) {
      const c10::Argument& argument = schema.arguments()[index];
      bool is_allowed = tensor.device() == device || name == "copy_" ||
                        (tensor.is_cpu() && may_be_on_host(name, argument, tensor));
      TORCH_CHECK(is_allowed, "Expected all tensors to be on the same device, but found ", *device, " and ",
                  tensor.device(), " (`", argument.name(), "` of `", name, "`)");
    });
  }
  return checked_index(device ? device->index() : -1);
}

// Device memory that a card's kernel takes while it runs, where that is known to be large.
inline size_t scratch_bytes(const std::string& name, const Stack& arguments) {
  if (name == "cumsum" && !arguments[2].isNone() && arguments[2].toScalarType() != arguments[0].toTensor().scalar_type())
    return arguments[0].toTensor().numel() * c10::elementSize(arguments[2].toScalarType());
  if (name != "_scaled_dot_product_flash_attention_for_cpu_backward") return 0;
  // Flash attention sums the queries' gradient in float32, and makes the keys' and values' for each query head.
  const Tensor &query = arguments[1].toTensor(), &key = arguments[2].toTensor();
  int64_t repeats = query.size(1) / key.size(1);
  return 4 * query.numel() + (repeats > 1 ? 2 * repeats * key.nbytes() : 0);
}

// Why the host waits for this call, or "" if it does not.
inline std::string wait_of(const std::string& name, const Stack& arguments) {
  if (WAITING.contains(name) || (name == "repeat_interleave" && arguments.back().isNone())) return name;
  if (name == "copy_") {
    const Tensor &target = arguments[0].toTensor(), &source = arguments[1].toTensor();
    if (target.is_cuda() == source.is_cuda() || !target.numel()) return "";
    // A copy from pageable memory is staged, and one to it returns only when it is done.
    if (target.is_cuda()) return arguments[2].toBool() ? "" : "a copy to the device";
    return arguments[2].toBool() && PinnedAllocator::get().holds(address_of(target)) ? "" : "a copy to the host";
  }
  std::string cause;
  if (INDEXING.contains(name)) {
    bool fills_a_scalar = name != "index" && arguments[2].toTensor().is_cpu() && !arguments[3].toBool();
    visit_tensors(arguments[1], [&](const Tensor& indices) {
      if (indices.is_cpu()) cause = "indices from the host";
      if (indices.scalar_type() == c10::kBool && !fills_a_scalar) cause = "indexing by a mask";
    });
  }
  return cause;
}

}  // namespace simulated
