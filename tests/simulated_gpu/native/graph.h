// CUDA graphs. A graph is a list of kernel calls on bare addresses, with every number fixed as it was at the capture.
#pragma once

#include <c10/core/InferenceMode.h>

#include "cpu_kernel.h"
#include "tensors.h"

namespace simulated_gpu {

class Graph {
 public:
  static inline Graph* capturing = nullptr;

  explicit Graph(std::shared_ptr<GraphPool> pool) : pool_(std::move(pool)) {}

  size_t size() const {
    return calls_.size();
  }

  void begin_capture() {
    capturing = this;
    DeviceMemory::instance().capture_pool = pool_;
  }

  // A real capture computes nothing. Here kernels do run, for the shapes of their results, so that is now undone.
  void end_capture() {
    capturing = nullptr;
    DeviceMemory::instance().capture_pool = nullptr;
    for (auto& [data, contents] : overwritten_) {
      if (is_alive(data)) std::memcpy(data, contents.data(), contents.size());
    }
    overwritten_.clear();
    for (auto& [data, size] : own_blocks_) poison(data, size);
  }

  // Note the memory of a tensor that a captured call uses, before the call writes to it.
  void track(const at::Tensor& tensor, bool is_written) {
    void* data = tensor.storage().mutable_data();
    const auto block = DeviceMemory::instance().find(data);
    if (!block.serial) return;
    if (block.pool == pool_) {
      if (is_written) own_blocks_[data] = block.size;
      return;
    }
    borrowed_blocks_[data] = block.serial;
    if (is_written) overwritten_.try_emplace(data, static_cast<const char*>(data), block.size);
  }

  void record(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> inputs, c10::ArrayRef<c10::IValue> results) {
    Call call{op};
    for (const auto& input : inputs) call.inputs.push_back(with_host_aliases(input));
    for (const auto& result : results) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        track(tensor, true);
        call.results.push_back(host_alias(tensor));
      });
    }
    calls_.push_back(std::move(call));
  }

  void check_pointers() {
    for (auto& [data, serial] : borrowed_blocks_) {
      TORCH_CHECK(is_alive(data), "CUDA graph: stale pointer. A tensor that the graph uses was freed or has moved");
    }
  }

  // Run the calls from `first` up to `last`. Python puts a graph's collectives between such runs.
  void replay(size_t first, size_t last) {
    c10::InferenceMode no_autograd;
    for (size_t at = first; at < last; at++) {
      const Call& call = calls_[at];
      Stack stack = call.inputs;
      run_cpu_kernel(call.op, &stack);
      auto address = call.results.begin();
      for (const auto& result : stack) {
        for_each_tensor(result, [&](const at::Tensor& tensor) {
          if (tensor.data_ptr() != address->data_ptr()) address->copy_(tensor);
          ++address;
        });
      }
    }
  }

 private:
  struct Call {
    c10::OperatorHandle op;
    Stack inputs;
    std::vector<at::Tensor> results;
  };

  bool is_alive(void* data) {
    return DeviceMemory::instance().find(data).serial == borrowed_blocks_.at(data);
  }

  std::shared_ptr<GraphPool> pool_;
  std::vector<Call> calls_;
  std::map<void*, size_t> own_blocks_;        // in the pool, with their sizes
  std::map<void*, int64_t> borrowed_blocks_;  // outside it, with their serials; the graph does not keep them alive
  std::map<void*, std::string> overwritten_;  // what borrowed blocks held before the capture
};

}  // namespace simulated_gpu
