// The CPU kernel that stands in for a CUDA kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace simulated_gpu {

using Stack = torch::jit::Stack;

// Whether a call is a bf16 matrix product on a processor without bf16, where fp32 is many times faster.
inline bool is_slow_product(const c10::OperatorHandle& op, const Stack& stack) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bf16")) return false;
#endif
  const auto& [name, overload] = op.operator_name();
  const bool is_product = name == "aten::mm" || name == "aten::bmm" || name == "aten::addmm";
  return is_product && overload == "out" && stack.back().toTensor().scalar_type() == at::kBFloat16;
}

// Replace the arguments on `stack`, which must be CPU tensors, by the operator's results.
inline void run_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  constexpr c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);
  if (!is_slow_product(op, *stack)) return op.redispatchBoxed(kCpu, stack);
  const at::Tensor out = stack->back().toTensor();
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    if (value->isTensor()) *value = value->toTensor().to(at::kFloat);
  }
  op.redispatchBoxed(kCpu, stack);
  stack->back() = out.copy_(stack->back().toTensor());
}

}  // namespace simulated_gpu
