// Passing the simulated GPU's tensors off as the host's, so that CPU kernels accept them.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/from_blob.h>

#include "memory.h"

namespace simulated_gpu {

// Change the device that a storage claims to be on. Its bytes stay where they are.
inline void relabel(const c10::Storage& storage, c10::Device device) {
  auto* impl = storage.unsafeGetStorageImpl();
  impl->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  impl->set_allocator(device.is_cuda() ? &DeviceMemory::instance() : c10::GetAllocator(c10::kCPU));
}

inline void relabel(const at::Tensor& tensor, c10::Device device) {
  struct Access : c10::TensorImpl {
    using c10::TensorImpl::device_opt_;  // it is protected
  };
  relabel(tensor.storage(), device);
  tensor.unsafeGetTensorImpl()->*(&Access::device_opt_) = device;
  tensor.unsafeGetTensorImpl()->_change_backend_component_keys(device);
}

// Give a storage a new block of device memory, with as much of its contents as fits.
inline void reallocate(const c10::Storage& storage, size_t size) {
  auto block = DeviceMemory::instance().allocate(size);
  if (size && storage.nbytes()) std::memcpy(block.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(block));
  storage.set_nbytes(size);
}

// Make a tensor the device's. What a CPU kernel has allocated for it moves to device memory, where it is counted.
inline void adopt(const at::Tensor& tensor, c10::Device device) {
  if (!DeviceMemory::owns(tensor.storage().data_ptr())) reallocate(tensor.storage(), tensor.storage().nbytes());
  relabel(tensor, device);
}

// A CPU tensor at the same address, which does not keep the memory alive: a bare pointer with a shape.
inline at::Tensor host_alias(const at::Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(c10::kCPU));
}

// Call `visit` on an operator's argument or result if it is a tensor, and on each tensor in it if it is a list.
template <typename Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) {
    visit(value.toTensor());
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

// A copy of an operator's argument or result, with a `host_alias` in place of each device tensor.
inline c10::IValue with_host_aliases(const c10::IValue& value) {
  if (value.isTensor()) {
    return value.toTensor().defined() && value.toTensor().is_cuda() ? host_alias(value.toTensor()) : value;
  }
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t at = 0; at < list.size(); at++) list.set(at, with_host_aliases(list.get(at)));
  return list;
}

}  // namespace simulated_gpu
