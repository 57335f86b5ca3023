// The memory of the simulated GPU and the pinned memory of its host. Both are host memory whose bytes are counted.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <bit>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

namespace simulated_gpu {

// In bytes. Python reads and resets these in place.
struct Usage {
  int64_t held = 0;
  int64_t peak = 0;

  void add(int64_t bytes) {
    held += bytes;
    peak = std::max(peak, held);
  }
};

// As in CUDA, each thread has a current device, which is 0 until that thread sets it.
inline thread_local c10::DeviceIndex current_device = 0;

// Fill with all ones, which is NaN as a float and -1 as an integer, so that reading it shows.
inline void* poison(void* data, size_t size) {
  return std::memset(data, 0xFF, size);
}

// The private memory of CUDA graphs. A block that a capture has freed stays reserved, for later captures to reuse.
struct GraphPool {
  std::multimap<size_t, void*> free_blocks;

  ~GraphPool() {
    for (auto& [size, data] : free_blocks) std::free(data);
  }
};

class DeviceMemory : public c10::Allocator {
 public:
  struct Block {
    size_t size;
    int64_t serial;  // tells a block from a later one at the same address
    std::shared_ptr<GraphPool> pool;
  };

  Usage usage;
  int64_t capacity = 0;
  std::shared_ptr<GraphPool> capture_pool;  // new blocks come from here while a graph is captured

  static DeviceMemory& instance() {
    static auto* memory = new DeviceMemory;  // never destroyed, since tensors may outlive any static
    return *memory;
  }

  c10::DataPtr allocate(size_t wanted) override {
    const c10::Device device(c10::kCUDA, current_device);
    if (wanted == 0) return {nullptr, nullptr, release, device};
    const size_t size = (wanted + kAlignment - 1) / kAlignment * kAlignment;
    std::lock_guard guard(lock_);
    if (own_device_ < 0) own_device_ = current_device;
    TORCH_CHECK(own_device_ == current_device, "This rank works on cuda:", int(own_device_), ", and now allocates on ",
                device, ", which is another rank's GPU");
    TORCH_CHECK_WITH(OutOfMemoryError, usage.held + int64_t(size) <= capacity,
                     "CUDA out of memory. Tried to allocate ", size, " bytes.");
    void* data = take_from_pool(size);
    if (!data) data = poison(std::aligned_alloc(kAlignment, size), size);
    blocks_[data] = {size, ++last_serial_, capture_pool};
    usage.add(size);
    return {data, data, release, device};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }

  static bool owns(const c10::DataPtr& data) {
    return data.get_deleter() == release;
  }

  // The live block that starts at `data`. Its serial is 0 if there is none.
  Block find(const void* data) {
    std::lock_guard guard(lock_);
    auto found = blocks_.find(data);
    return found == blocks_.end() ? Block{} : found->second;
  }

 private:
  static constexpr size_t kAlignment = 512;  // PyTorch's caching allocator rounds to this

  void* take_from_pool(size_t size) {
    if (!capture_pool) return nullptr;
    auto node = capture_pool->free_blocks.extract(size);
    return node ? node.mapped() : nullptr;
  }

  static void release(void* data) {
    if (!data) return;
    auto& self = instance();
    std::lock_guard guard(self.lock_);
    Block block = self.blocks_.extract(data).mapped();
    self.usage.add(-int64_t(block.size));
    if (block.pool) {
      block.pool->free_blocks.emplace(block.size, data);
    } else {
      std::free(data);
    }
  }

  std::mutex lock_;
  std::map<const void*, Block> blocks_;
  int64_t last_serial_ = 0;
  c10::DeviceIndex own_device_ = -1;
};

// Like PyTorch's CachingHostAllocator, it rounds each block up to a power of two, and keeps it once it is freed.
class PinnedMemory : public c10::Allocator {
 public:
  Usage usage;

  static PinnedMemory& instance() {
    static auto* memory = new PinnedMemory;
    return *memory;
  }

  c10::DataPtr allocate(size_t wanted) override {
    if (wanted == 0) return {nullptr, nullptr, release, c10::kCPU};
    const size_t size = std::bit_ceil(wanted);
    std::lock_guard guard(lock_);
    void* data = nullptr;
    if (auto cached = free_blocks_.extract(size)) {
      data = cached.mapped();
    } else {
      data = std::aligned_alloc(64, std::max<size_t>(size, 64));
      sizes_[static_cast<const char*>(data)] = size;
      usage.add(size);
    }
    return {poison(data, wanted), data, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }

  // Give the freed blocks back, as `torch._C._host_emptyCache` does.
  void empty_cache() {
    std::lock_guard guard(lock_);
    for (auto& [size, data] : free_blocks_) {
      sizes_.erase(static_cast<const char*>(data));
      usage.add(-int64_t(size));
      std::free(data);
    }
    free_blocks_.clear();
  }

  bool contains(const void* data) {
    const auto* byte = static_cast<const char*>(data);
    std::lock_guard guard(lock_);
    auto next = sizes_.upper_bound(byte);
    return next != sizes_.begin() && byte < std::prev(next)->first + std::prev(next)->second;
  }

 private:
  static void release(void* data) {
    if (!data) return;
    auto& self = instance();
    std::lock_guard guard(self.lock_);
    self.free_blocks_.emplace(self.sizes_.at(static_cast<const char*>(data)), data);
  }

  std::mutex lock_;
  std::map<const char*, size_t> sizes_;
  std::multimap<size_t, void*> free_blocks_;
};

}  // namespace simulated_gpu
