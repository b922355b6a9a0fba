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

// The arguments are two codes to a byte and the inner tiles. The shape is a card's, and the bytes keep their order.
inline void pack_int4(const c10::OperatorHandle&, Stack& stack, int) {
  Tensor codes = stack[0].toTensor();
  int64_t tiles = stack[1].toInt();
  TORCH_CHECK(codes.dim() == 2 && codes.scalar_type() == c10::kByte && codes.is_contiguous(), "expected uint8 rows");
  TORCH_CHECK((tiles == 2 || tiles == 4 || tiles == 8) && codes.size(1) % (8 * tiles) == 0, "wrong innerKTiles");
  stack = {codes.clone().view(c10::kInt).view({codes.size(0) / 8, -1, 32, tiles / 2})};
}

// The arguments are the rows, the packed codes, the size of a group, and the scales and zeros.
inline void int4_product(const c10::OperatorHandle&, Stack& stack, int) {
  Tensor rows = stack[0].toTensor(), packed = stack[1].toTensor(), numbers = stack[3].toTensor();
  int64_t group = stack[2].toInt(), outputs = packed.size(0) * 8;
  TORCH_CHECK(rows.dim() == 2 && rows.scalar_type() == c10::kBFloat16 && rows.is_contiguous(), "expected bf16 rows");
  TORCH_CHECK(group == 32 || group == 64 || group == 128 || group == 256, "wrong qGroupSize");
  TORCH_CHECK(numbers.scalar_type() == c10::kBFloat16 && numbers.is_contiguous(), "expected bf16 scales");
  TORCH_CHECK(numbers.sizes() == c10::IntArrayRef({rows.size(1) / group, outputs, 2}), "wrong shape of scales");
  if (rows.is_meta()) return void(stack = {rows.new_empty({rows.size(0), outputs})});
  Tensor bytes = packed.view({outputs, -1}).view(c10::kByte).to(c10::kFloat).unsqueeze(2);
  Tensor codes = bytes.expand({-1, -1, 2}).clone();
  codes.select(2, 0).div_(16).floor_();
  codes.select(2, 1).fmod_(16);
  numbers = numbers.transpose(0, 1).to(c10::kFloat);
  Tensor weight = codes.reshape({outputs, -1, group}).sub(8).mul(numbers.narrow(2, 0, 1)).add(numbers.narrow(2, 1, 1));
  stack = {rows.to(c10::kFloat).matmul(weight.flatten(1).t()).to(c10::kBFloat16)};
}

inline const std::map<std::string, StandIn> STAND_INS = {
    {"aten::_convert_weight_to_int4pack", pack_int4},
    {"aten::_weight_int4pack_mm", int4_product},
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
