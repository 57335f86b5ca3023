// A `cuda` device for PyTorch's CPU build: this registers what a CUDA build would, and what Python's side calls.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <malloc.h>
#include <torch/library.h>

#include "launch.h"

namespace simulated_gpu {

static c10::DeviceIndex device_count = 0;

// There is one stream on a device, and all work is done by the time that its call returns.
struct DeviceGuardImpl : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override {
    return {c10::kCUDA, current_device};
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Stream getStream(c10::Device device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuardImpl);

static constexpr c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

static at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                        std::optional<at::Device> device, std::optional<bool> pin_memory,
                        std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_generic(size, &DeviceMemory::instance(), kCudaKeys, c10::dtype_or_default(dtype), format);
}

static at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                                std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard on_device(device);
  auto* memory = &DeviceMemory::instance();
  return at::detail::empty_strided_generic(size, stride, memory, kCudaKeys, c10::dtype_or_default(dtype));
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&Launch::run>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("record_stream", [](at::Tensor&, at::Stream) {});
  // These have a composite kernel, which the dispatcher would prefer to the fallback.
  for (auto name : {"copy_", "convolution", "native_layer_norm", "silu_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&Launch::run>());
  }
}

// What Python calls with tensors, or what may raise. A graph is named by its address.
TORCH_LIBRARY(simulated_gpu, library) {
  library.def("host_alias", host_alias);
  library.def("synchronize", [](std::string cause) { synchronize(cause); });
  library.def("resize(Storage storage, int size) -> ()", [](c10::Storage storage, int64_t size) {
    const c10::DeviceGuard on_device(storage.device());
    reallocate(storage, size);
  });
  library.def("track", [](at::Tensor tensor) { Graph::capturing->track(tensor, true); });
  library.def("check_pointers", [](int64_t graph) { reinterpret_cast<Graph*>(graph)->check_pointers(); });
  library.def("replay", [](int64_t graph, int64_t first, int64_t last) {
    reinterpret_cast<Graph*>(graph)->replay(first, last);
  });
}

// What Python calls through ctypes, where no dispatch mode or tracer sees it.
extern "C" {

void configure(int devices, int64_t capacity) {
  device_count = devices;
  DeviceMemory::instance().capacity = capacity;
  // Like CUDA's caching allocator, keep freed blocks. Else each large tensor would fault its pages in anew.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
}
int get_device() { return current_device; }
void set_device(int index) { current_device = index; }
void set_sync_debug_mode(int mode) { sync_debug_mode = mode; }
Usage* device_usage() { return &DeviceMemory::instance().usage; }
Usage* pinned_usage() { return &PinnedMemory::instance().usage; }
void empty_pinned_cache() { PinnedMemory::instance().empty_cache(); }

// Graphs with the same `pool_id` share their memory for as long as one of them lives.
Graph* begin_capture(int64_t pool_id) {
  static std::map<int64_t, std::weak_ptr<GraphPool>> pools;
  auto pool = pools[pool_id].lock();
  if (!pool) pools[pool_id] = pool = std::make_shared<GraphPool>();
  auto* graph = new Graph(pool);
  graph->begin_capture();
  return graph;
}
void end_capture(Graph* graph) { graph->end_capture(); }
int64_t graph_size(Graph* graph) { return graph->size(); }
void delete_graph(Graph* graph) { delete graph; }
}

}  // namespace simulated_gpu

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) { SetAllocator(kCUDA, &simulated_gpu::DeviceMemory::instance()); }
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return simulated_gpu::device_count; }
  DeviceIndex getCurrentDevice() const override { return simulated_gpu::current_device; }
  int getNumGPUs() const override { return simulated_gpu::device_count; }
  bool isPinnedPtr(const void* data) const override { return simulated_gpu::PinnedMemory::instance().contains(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &simulated_gpu::PinnedMemory::instance(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
