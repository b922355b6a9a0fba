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

inline const std::map<std::string, StandIn> STAND_INS = {
    {"aten::mm.dtype", widening_product},
    {"aten::bmm.dtype", widening_product},
    {"aten::_softmax", widening_softmax},
    {"aten::_log_softmax", widening_softmax},
    {"aten::_softmax_backward_data", narrowing_softmax_backward},
    {"aten::_log_softmax_backward_data", narrowing_softmax_backward},
    {"aten::histc", integer_histogram},
    {"aten::native_dropout", dropout},
};

}  // namespace simulated
