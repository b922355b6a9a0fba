// Forms of operators that only CUDA has, written with others. They take CPU or meta tensors.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "aliases.h"
#include "driver.h"

namespace simulated {

using StandIn = void (*)(const c10::OperatorHandle&, Stack&, int device);

// `mm` and `bmm` with an `out_dtype`.
inline void widening_product(const c10::OperatorHandle&, Stack& stack, int) {
  Tensor left = stack[0].toTensor(), right = stack[1].toTensor();
  TORCH_CHECK(left.dtype() == right.dtype(), "input dtypes must be the same");
  stack = {left.to(c10::kFloat).matmul(right.to(c10::kFloat)).to(stack[2].toScalarType())};
}

// The arguments are the input, the dimension and `half_to_float`.
inline void widening_softmax(const c10::OperatorHandle& op, Stack& stack, int) {
  if (stack[2].toBool()) stack = {stack[0].toTensor().to(c10::kFloat), stack[1], false};
  op.callBoxed(stack);
}

// The arguments are the gradient, the output, the dimension and the input's dtype.
inline void narrowing_softmax_backward(const c10::OperatorHandle& op, Stack& stack, int) {
  auto dtype = std::exchange(stack[3], stack[0].toTensor().scalar_type()).toScalarType();
  op.callBoxed(stack);
  stack[0] = stack[0].toTensor().to(dtype);
}

inline void integer_histogram(const c10::OperatorHandle& op, Stack& stack, int) {
  Tensor input = stack[0].toTensor();
  if (!input.is_floating_point()) stack[0] = input.to(c10::kDouble);
  op.callBoxed(stack);
  stack[0] = stack[0].toTensor().to(input.scalar_type());
}

// The CPU's kernel would draw from the CPU's generator.
inline void dropout(const c10::OperatorHandle&, Stack& stack, int device) {
  Tensor input = stack[0].toTensor();
  double kept = stack[2].isNone() || stack[2].toBool() ? 1 - stack[1].toDouble() : 1;
  Tensor mask = input.new_empty(input.sizes(), c10::kBool);
  if (!mask.is_meta()) mask.bernoulli_(kept, host_generator(default_generators[device]));
  stack = {input.mul(mask).mul_(kept ? 1 / kept : 0), mask};
}

// Views a tensor as [rows, the elements of `shape`], in at least float32.
inline Tensor as_rows(const Tensor& tensor, const c10::IValue& shape) {
  auto dtype = c10::promoteTypes(tensor.scalar_type(), c10::kFloat);
  return tensor.reshape({-1, c10::multiply_integers(shape.toIntVector())}).to(dtype);
}

// The arguments are the input, the normalized shape, the weight and epsilon. It also gives the reciprocal RMS.
inline void rms_norm(const c10::OperatorHandle&, Stack& stack, int) {
  Tensor input = stack[0].toTensor(), rows = as_rows(input, stack[1]);
  double usual = rows.scalar_type() == c10::kDouble ? 0x1p-52 : 0x1p-23;
  Tensor factor = rows.square().mean(1, true).add(stack[3].isNone() ? usual : stack[3].toDouble()).rsqrt();
  Tensor output = rows.mul(factor);
  if (stack[2].isTensor() && stack[2].toTensor().defined()) output = output.mul(as_rows(stack[2].toTensor(), stack[1]));
  auto sizes = input.sizes().vec();
  std::fill(sizes.end() - stack[1].toIntVector().size(), sizes.end(), 1);
  stack = {output.to(input.scalar_type()).reshape(input.sizes()).contiguous(), factor.reshape(sizes)};
}

// The arguments are the gradient, the input, the normalized shape, the reciprocal RMS and the weight.
inline void rms_norm_backward(const c10::OperatorHandle&, Stack& stack, int) {
  Tensor input = stack[1].toTensor(), grad = as_rows(stack[0].toTensor(), stack[2]), for_weight;
  Tensor factor = stack[3].toTensor().reshape({-1, 1}), normed = as_rows(input, stack[2]).mul(factor);
  if (stack[4].isTensor() && stack[4].toTensor().defined()) {
    Tensor weight = stack[4].toTensor();
    for_weight = grad.mul(normed).sum(0).to(weight.scalar_type()).reshape(weight.sizes());
    grad = grad.mul(as_rows(weight, stack[2]));
  }
  Tensor for_input = grad.sub(normed.mul(grad.mul(normed).mean(1, true))).mul(factor);
  stack = {for_input.to(input.scalar_type()).reshape(input.sizes()), for_weight};
}

inline const std::map<std::string, StandIn> STAND_INS = {
    {"aten::mm.dtype", widening_product},
    {"aten::bmm.dtype", widening_product},
    {"aten::_softmax", widening_softmax},
    {"aten::_log_softmax", widening_softmax},
    {"aten::_softmax_backward_data", narrowing_softmax_backward},
    {"aten::_log_softmax_backward_data", narrowing_softmax_backward},
    {"aten::histc", integer_histogram},
    {"aten::native_dropout", dropout},
    {"aten::_fused_rms_norm", rms_norm},
    {"aten::_fused_rms_norm_backward", rms_norm_backward},
};

}  // namespace simulated
