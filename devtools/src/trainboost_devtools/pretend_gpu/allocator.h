// Device memory, the pools of graphs, and views of one as the other kind of tensor.
#pragma once
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include <list>

#include "streams.h"

extern "C" {
int pretend_fresh_byte = 0;
// Live bytes are those of tensors. Reserved bytes add what pools hold besides.
std::atomic<int64_t> pretend_live_bytes[kMostDevices], pretend_peak_bytes[kMostDevices];
std::atomic<int64_t> pretend_reserved_bytes[kMostDevices], pretend_peak_reserved_bytes[kMostDevices];
}

namespace {

using at::Tensor;
constexpr int64_t kMiB = 1 << 20;

void count_bytes(DeviceIndex device, int64_t live, int64_t reserved) {
  live = pretend_live_bytes[device] += live;
  reserved = pretend_reserved_bytes[device] += reserved;
  if (live > pretend_peak_bytes[device]) pretend_peak_bytes[device] = live;
  if (reserved > pretend_peak_reserved_bytes[device]) pretend_peak_reserved_bytes[device] = reserved;
}

// A GPU's fresh memory is dirty. Beyond `most` bytes it stays untouched, so that it costs nothing.
Storage fresh_memory(int64_t size, int64_t most) {
  Storage memory(Storage::use_byte_size_t(), size, GetCPUAllocator());
  if (size) memset(memory.mutable_data(), pretend_fresh_byte, std::min(size, most));
  return memory;
}

int64_t round_up(int64_t size, int64_t step) { return (size + step - 1) / step * step; }

// Best fit within segments of the sizes that torch's allocator takes. Each stream has its own.
struct Pool {
  struct Span {
    Storage segment;
    StreamId stream;
    int64_t offset, size;
    bool is_free;
  };
  using Place = std::list<Span>::iterator;

  DeviceIndex device;
  int graphs = 0;
  std::list<Span> spans;

  explicit Pool(DeviceIndex device) : device(device) {}
  ~Pool() {
    for (const Span& span : spans) count_bytes(device, 0, -span.size);
  }

  Place take(int64_t size, StreamId stream) {
    size = round_up(size, 512);
    Place best = spans.end();
    for (Place span = spans.begin(); span != spans.end(); ++span) {
      const bool is_small = span->segment.nbytes() == 2 * kMiB;
      const bool fits = span->is_free && span->stream == stream && span->size >= size && is_small == (size <= kMiB);
      if (fits && (best == spans.end() || span->size < best->size)) best = span;
    }
    if (best == spans.end()) {
      const int64_t whole = size <= kMiB ? 2 * kMiB : size < 10 * kMiB ? 20 * kMiB : round_up(size, 2 * kMiB);
      best = spans.insert(spans.end(), {fresh_memory(whole, 20 * kMiB), stream, 0, whole, true});
      count_bytes(device, 0, whole);
    }
    if (best->size > size)
      spans.insert(std::next(best), {best->segment, stream, best->offset + size, best->size - size, true});
    best->size = size;
    best->is_free = false;
    return best;
  }

  void give_back(Place span) {
    Lock lock(mutex);
    span->is_free = true;
    if (span->offset && std::prev(span)->is_free) --span;
    for (Place next = std::next(span); next != spans.end() && next->offset && next->is_free; next = spans.erase(next))
      span->size += next->size;
  }
};

// Host memory that counts as a device's for as long as a tensor holds it.
struct Block {
  Storage memory;
  DeviceIndex device;
  int64_t size;
  std::shared_ptr<Pool> pool;
  Pool::Place span;
  std::shared_ptr<bool> is_freed;  // shared with the graphs that have its address

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    count_bytes(block->device, -block->size, block->pool ? 0 : -block->size);
    if (block->pool) block->pool->give_back(block->span);
    if (block->is_freed) *block->is_freed = true;
  }
};

DataPtr on_device(const Storage& memory, Device device) {
  auto* block = new Block{memory, device.index(), static_cast<int64_t>(memory.nbytes())};
  count_bytes(block->device, block->size, block->size);
  return {const_cast<void*>(memory.data()), block, Block::release, device};
}

DataPtr from_pool(const std::shared_ptr<Pool>& pool, int64_t size) {
  Pool::Place span = pool->take(size, current_streams[current]);
  count_bytes(current, size, 0);
  auto* block = new Block{span->segment, current, size, pool, span};
  return {static_cast<char*>(span->segment.mutable_data()) + span->offset, block, Block::release, {kCUDA, current}};
}

DataPtr allocate_in_capture(int64_t size);

struct PretendAllocator : Allocator {
  DataPtr allocate(size_t size) override {
    if (size && is_captured(current_streams[current])) return allocate_in_capture(size);
    return on_device(fresh_memory(size, kMiB), Device(kCUDA, current));
  }
  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }
} allocator;

// Host memory that only its deleter marks as pinned.
struct PinnedAllocator : Allocator {
  static void release(void* context) { delete static_cast<Storage*>(context); }
  DataPtr allocate(size_t size) override {
    auto* memory = new Storage(Storage::use_byte_size_t(), size, GetCPUAllocator());
    return {memory->mutable_data(), memory, release, kCPU};
  }
  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }
} pinned_allocator;

bool is_pinned(const Tensor& tensor, std::optional<Device> = {}) {
  return tensor.storage().data_ptr().get_deleter() == &PinnedAllocator::release;
}

Tensor laid_out_like(const Tensor& model, Storage storage, DispatchKey key) {
  auto result = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), model.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  return result;
}

// A CPU tensor at the same address, which keeps `owner` alive.
Tensor view_holding(const Tensor& tensor, const Storage& owner) {
  auto release = [](void* context) { delete static_cast<Storage*>(context); };
  DataPtr data(const_cast<void*>(tensor.storage().data()), new Storage(owner), release, kCPU);
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data), GetCPUAllocator(), true);
  return laid_out_like(tensor, std::move(storage), DispatchKey::CPU);
}

Tensor host_view(const Tensor& tensor) {
  return tensor.defined() && tensor.is_cuda() ? view_holding(tensor, tensor.storage()) : tensor;
}

Storage device_storage(const Storage& memory, Device device) {
  return Storage(Storage::use_byte_size_t(), memory.nbytes(), on_device(memory, device), &allocator, true);
}

Tensor device_view(const Tensor& tensor, Device device) {
  if (!tensor.defined() || !tensor.is_cpu()) return tensor;
  return laid_out_like(tensor, device_storage(tensor.storage(), device), DispatchKey::CUDA);
}

void resize_storage(const Tensor& tensor, int64_t size) {
  DeviceGuard guard(tensor.device());
  auto* storage = tensor.storage().unsafeGetStorageImpl();
  const size_t kept = std::min<size_t>(size, storage->nbytes());
  if (kept && is_captured(current_streams[current])) refuse("the simulated GPU can't capture moving a storage");
  DataPtr data = allocator.allocate(size);
  if (kept) memcpy(data.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(size);
}

template <class Function>
IValue map_tensors(const IValue& value, Function function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (value.isTuple()) {
    std::vector<IValue> items;
    for (const auto& item : value.toTupleRef().elements()) items.push_back(map_tensors(item, function));
    return ivalue::Tuple::create(items);
  }
  if (!value.isList()) return value;
  impl::GenericList items(value.toList().elementType());
  for (IValue item : value.toList()) items.push_back(map_tensors(item, function));
  return items;
}

}  // namespace
