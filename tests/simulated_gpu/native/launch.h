// Running an operator on the simulated GPU: CUDA's rules are checked, and then the CPU's kernel does the work.
#pragma once

#include <c10/core/DeviceGuard.h>

#include <set>

#include "graph.h"

namespace simulated_gpu {

enum SyncDebugMode { kAllow, kWarn, kError };  // as in `torch.cuda.set_sync_debug_mode`
inline int sync_debug_mode = kAllow;

// Report that the host would now wait for the device.
inline void synchronize(std::string_view cause) {
  TORCH_CHECK(!Graph::capturing, "CUDA error: operation not permitted when stream is capturing (", cause, ")");
  TORCH_CHECK(sync_debug_mode != kError, "called a synchronizing CUDA operation (", cause, ")");
  if (sync_debug_mode == kWarn) TORCH_WARN("called a synchronizing CUDA operation (", cause, ")");
}

class Launch {
 public:
  // The dispatcher's kernel for every operator on `cuda` tensors.
  static void run(const c10::OperatorHandle& op, Stack* stack) {
    Launch launch(op, stack);
    launch.check_arguments();
    launch.compute();
  }

 private:
  using Names = std::set<std::string_view>;

  // These hand a value to the host, or need one for the size of their result.
  static inline const Names kReadingBack = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_dim",
                                            "unique_consecutive", "equal", "bincount"};
  // These only change a tensor's metadata, so a graph does not record them.
  static inline const Names kViews = {"as_strided", "view", "_reshape_alias", "unfold", "resize_", "set_",
                                      "view_as_real", "view_as_complex", "is_set_to"};
  static inline const Names kIndexing = {"index", "_index_put_impl_"};
  // Besides pointwise operators, these take a CPU tensor with no dimensions as a number.
  static inline const Names kTakingNumbers = {"floor_divide", "fill_", "masked_fill_", "where", "index_fill_"};

  Launch(const c10::OperatorHandle& op, Stack* stack)
      : op_(op), stack_(*stack), name_(op.schema().name()), count_(op.schema().arguments().size()) {
    name_.remove_prefix(name_.find("::") + 2);
  }

  c10::IValue& argument(size_t at) {
    return stack_[stack_.size() - count_ + at];
  }

  void check_arguments() {
    for (size_t at = 0; at < count_; at++) {
      c10::IValue& value = argument(at);
      TORCH_CHECK(!value.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
      if (value.isDevice() && value.toDevice().is_cuda()) {
        if (value.toDevice().has_index()) device_ = value.toDevice();
        value = c10::Device(c10::kCPU);
      } else if (value.isStorage()) {
        TORCH_CHECK(value.toStorage().device().is_cuda(), "Expected a storage on the same device, but found cpu");
        storages_.push_back(value.toStorage());
      }
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        tensor.is_cuda() ? check_device_tensor(tensor, at) : check_host_tensor(tensor, at);
      });
    }
    if (kReadingBack.contains(name_) || (name_ == "repeat_interleave" && stack_.back().isNone())) synchronize(name_);
  }

  void check_device_tensor(const at::Tensor& tensor, size_t at) {
    const bool has_memory = !tensor.numel() || tensor.storage().nbytes();
    TORCH_CHECK(has_memory || kViews.contains(name_), "CUDA error: an illegal memory access in ", name_);
    // Reading by a mask needs no rule here: it calls `nonzero` on its way to the kernel.
    const bool is_mask = argument(at).isList() && tensor.scalar_type() == at::kBool;
    if (name_ == "_index_put_impl_" && is_mask && !is_masked_fill()) synchronize("writing by a mask");
    if (Graph::capturing && !kViews.contains(name_)) {
      const auto* alias = op_.schema().arguments()[at].alias_info();
      Graph::capturing->track(tensor, alias && alias->isWrite());
    }
    device_ = tensor.device();
    tensors_.push_back(tensor);
  }

  void check_host_tensor(const at::Tensor& tensor, size_t at) {
    if (name_ == "copy_") {
      const bool is_asynchronous = argument(2).toBool() && PinnedMemory::instance().contains(tensor.data_ptr());
      if (tensor.numel() && !is_asynchronous) synchronize(at == 0 ? "copy to the host" : "copy to the device");
    } else if (kIndexing.contains(name_) && at > 0 && (argument(at).isList() || !tensor.dim())) {
      if (tensor.dim()) synchronize("indexing by a CPU tensor");
    } else {
      const bool takes_numbers = op_.hasTag(at::Tag::pointwise) || kTakingNumbers.contains(name_);
      const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number() || (!tensor.dim() && takes_numbers);
      TORCH_CHECK(is_number, "Expected all tensors to be on the same device, but found cuda and cpu in ", name_);
    }
  }

  // CUDA runs `x[mask] = number` as `masked_fill_`, which does not wait.
  bool is_masked_fill() {
    const auto& values = argument(2).toTensor();
    return values.is_cpu() && values.numel() == 1 && !argument(3).toBool();
  }

  void compute() {
    const c10::DeviceGuard on_device(device_);
    Graph* graph = kViews.contains(name_) ? nullptr : Graph::capturing;
    const Stack inputs(graph ? stack_.end() - count_ : stack_.end(), stack_.end());

    relabel_arguments(c10::kCPU);
    try {
      run_cpu_kernel(op_, &stack_);
    } catch (...) {
      relabel_arguments(device_);
      throw;
    }
    relabel_arguments(device_);

    for (const auto& tensor : tensors_) adopt(tensor, device_);  // the kernel may have resized its `out`
    const auto results = torch::jit::last(stack_, op_.schema().returns().size());
    if (name_ != "copy_") {  // which returns its first argument, on whichever side that is
      for (const auto& result : results) {
        for_each_tensor(result, [&](const at::Tensor& tensor) { adopt(tensor, device_); });
      }
    }
    if (graph) graph->record(op_, inputs, results);
  }

  void relabel_arguments(c10::Device device) {
    for (const auto& tensor : tensors_) relabel(tensor, device);
    for (const auto& storage : storages_) relabel(storage, device);
  }

  const c10::OperatorHandle& op_;
  Stack& stack_;
  std::string_view name_;
  const size_t count_;  // of arguments
  c10::Device device_{c10::kCUDA, current_device};
  std::vector<at::Tensor> tensors_;  // the arguments that are on the device
  std::vector<c10::Storage> storages_;
};

}  // namespace simulated_gpu
