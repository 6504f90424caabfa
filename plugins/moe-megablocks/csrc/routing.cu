// See ops/routing.py for the definition. The radix sort reads only the bits that an expert's number can have.
#include <algorithm>
#include <cstdint>

#include <cub/device/device_histogram.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "vector_math.h"

#define RETURN_IF_FAILED(call) \
  if (const cudaError_t status = (call)) return status

namespace {

constexpr int kBlock = 256;

__global__ void number_slots(int32_t* keys, int32_t* slots, const int64_t* choices, int count) {
  const int64_t slot = static_cast<int64_t>(blockIdx.x) * kBlock + threadIdx.x;
  if (slot < count) {
    keys[slot] = static_cast<int32_t>(choices[slot]);
    slots[slot] = static_cast<int32_t>(slot);
  }
}

}  // namespace

// With no `scratch`, it only sets `*scratch_bytes`. It allocates nothing, and never waits for the stream.
EXPORTED(int, route, char* scratch, int64_t* scratch_bytes, int32_t* order, int32_t* offsets, const int64_t* choices,
         int64_t slot_count, int64_t expert_count, cudaStream_t stream, int64_t threads) {
  const int count = static_cast<int>(slot_count), experts = static_cast<int>(expert_count);
  int bits = 1;
  while (1 << bits < experts) ++bits;

  // The scratch memory holds three arrays, and then what CUB itself needs.
  const size_t array_bytes = (sizeof(int32_t) * count + 255) / 256 * 256;
  const auto array = [&](int index) { return reinterpret_cast<int32_t*>(scratch ? scratch + index * array_bytes : nullptr); };
  int32_t *keys = array(0), *slots = array(1), *ranked = array(2), *ends = offsets + 1;
  void* work = array(3);

  if (scratch) {
    RETURN_IF_FAILED(cudaMemsetAsync(offsets, 0, sizeof(int32_t), stream));
    number_slots<<<(slot_count + kBlock - 1) / kBlock, kBlock, 0, stream>>>(keys, slots, choices, count);
    RETURN_IF_FAILED(cudaGetLastError());
  }
  const size_t room = scratch ? *scratch_bytes - 3 * array_bytes : 0;
  size_t sort = room, histogram = room, scan = room;
  RETURN_IF_FAILED(cub::DeviceRadixSort::SortPairs(work, sort, keys, ranked, slots, order, count, 0, bits, stream));
  RETURN_IF_FAILED(cub::DeviceHistogram::HistogramEven(work, histogram, ranked, ends, experts + 1, 0, experts, count, stream));
  RETURN_IF_FAILED(cub::DeviceScan::InclusiveSum(work, scan, ends, ends, experts, stream));
  if (!scratch) *scratch_bytes = 3 * array_bytes + std::max({sort, histogram, scan});
  return cudaSuccess;
}
