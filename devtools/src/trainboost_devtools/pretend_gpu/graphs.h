// Capture and replay. A node holds addresses and values, and keeps no device tensor alive.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include "allocator.h"

namespace {

using torch::jit::Stack;

struct Graph {
  std::shared_ptr<Pool> pool;
  std::vector<std::function<void()>> nodes;
  int64_t kernels = 0;
  std::map<std::shared_ptr<bool>, std::string> borrowed;  // memory outside pools, with the first op to use it

  ~Graph() { --pool->graphs; }
};
auto& graphs = *new std::map<int64_t, std::unique_ptr<Graph>>;  // never destroyed: at exit, torch may be gone
std::map<int64_t, std::weak_ptr<Pool>> pools;

void check_capture_is_valid() {
  TORCH_CHECK(!capture->is_invalid, "CUDA error: operation failed due to a previous error during capture");
}

int64_t begin_capture(int64_t pool_id, std::string error_mode) {
  static int64_t last = 0;
  Lock lock(mutex);
  if (!current_streams[current]) invalidate("CUDA graphs must be captured on a non-default stream.");
  TORCH_CHECK(!capture, "Only one capture may be underway at a time in a process.");
  auto pool = pools[pool_id].lock();
  TORCH_CHECK(!pool || pool->graphs, "use_count > 0 INTERNAL ASSERT FAILED: a tensor outlives all of this pool's graphs");
  if (!pool) pools[pool_id] = pool = std::make_shared<Pool>(current);
  TORCH_CHECK(pool->device == current, "The simulated GPU's pools serve one device each.");
  ++pool->graphs;
  graphs[++last].reset(new Graph{pool});
  capture = Capture{last, graphs[last].get(), current_streams[current], error_mode};
  any_capture = true;
  return last;
}

void end_capture() {
  Lock lock(mutex);
  TORCH_CHECK(capture && capture->origin == current_streams[current], "Capture must end on the same stream it began on.");
  Capture ended = *std::exchange(capture, std::nullopt);
  any_capture = false;
  TORCH_CHECK(!ended.is_invalid, "CUDA error: operation failed due to a previous error during capture");
  for (auto& [stream, progress] : ended.streams)
    TORCH_CHECK(progress[stream] == ended.streams[ended.origin][stream], "CUDA error: capturing stream has unjoined work");
}

void drop_graph(int64_t id) {
  std::unique_ptr<Graph> graph;
  Lock lock(mutex);
  if (capture && capture->id == id) capture.reset(), any_capture = false;
  graph = std::move(graphs.extract(id).mapped());
}

DataPtr allocate_in_capture(int64_t size) {
  Lock lock(mutex);
  DataPtr data = from_pool(capture->graph->pool, size);
  if (!pretend_fresh_byte)  // stubs write nothing, and rely on zeros
    capture->graph->nodes.push_back([start = data.get(), size] { memset(start, 0, std::min(size, kMiB)); });
  return data;
}

// Counts a kernel of the current stream into the capture, and gives its place among the nodes.
int64_t add_kernel(DeviceIndex device) {
  Lock lock(mutex);
  check_capture_is_valid();
  ++capture->streams[current_streams[device]][current_streams[device]];
  ++capture->graph->kernels;
  return capture->graph->nodes.size();
}

// What a node keeps of a tensor: a device's or pinned address, or the value of a number on the host.
Tensor frozen(const Tensor& tensor, std::string op) {
  if (!tensor.is_cuda()) {
    if (tensor.dim() || (op == "aten::copy_" && is_pinned(tensor))) return view_holding(tensor, tensor.storage());
    Tensor value = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) value.unsafeGetTensorImpl()->set_wrapped_number(true);
    return value;
  }
  auto* block = tensor.storage().data_ptr().cast_context<Block>(Block::release);
  if (!block) return host_view(tensor);
  Lock lock(mutex);
  if (tensor.numel() && !block->pool) {
    if (!block->is_freed) block->is_freed = std::make_shared<bool>(false);
    capture->graph->borrowed.emplace(block->is_freed, op);
  }
  return view_holding(tensor, block->memory);
}

// The same layout on other memory. Zeros are valid indices, whatever an earlier node would have computed.
Tensor zeroed(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  const size_t size = tensor.storage().nbytes();
  void* zeros = calloc(size + 1, 1);
  Storage storage(Storage::use_byte_size_t(), size, DataPtr(zeros, zeros, free, kCPU), GetCPUAllocator(), true);
  return laid_out_like(tensor, std::move(storage), DispatchKey::CPU);
}

Tensor on_meta(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), GetAllocator(kMeta), true);
  return laid_out_like(tensor, std::move(storage), DispatchKey::Meta);
}

template <class Function>
Stack map_arguments(const Stack& given, Device device, Function function) {
  Stack mapped;
  for (const IValue& value : given) mapped.push_back(value.isDevice() ? IValue(device) : map_tensors(value, function));
  return mapped;
}

std::vector<Tensor> tensors_of(const IValue& value) {
  std::vector<Tensor> found;
  map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

const DispatchKeySet kAboveKernels = autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset;

// The arguments and results of a run that touches no real memory. The CPU's kernel gives an eager run's very strides.
std::pair<Stack, Stack> rehearse(const OperatorHandle& op, const Stack& given) {
  auto run = [&](Stack arguments, DispatchKey key) {
    Stack results = arguments;
    op.redispatchBoxed(DispatchKeySet(key), &results);
    return std::pair(arguments, results);
  };
  if (!op.hasTag(at::Tag::nondeterministic_seeded) || op.schema().name().find("attention") != std::string::npos) {
    try {
      return run(map_arguments(given, kCPU, zeroed), DispatchKey::CPU);
    } catch (const std::exception&) {  // such as a division by those zeros
    }
  }
  return run(map_arguments(given, kMeta, on_meta), DispatchKey::Meta);
}

bool is_written(const Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// Adds the op to the capture. Gives its results, with None for each that is an argument.
Stack record_op(const OperatorHandle& op, const Stack& given, Device device) {
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  if (name.starts_with("c10d::")) refuse("the simulated GPU can't capture " + name);
  impl::ExcludeDispatchKeyGuard below(kAboveKernels | python_ks);
  DeviceGuard guard(device);
  Stack results(schema.returns().size());
  if (!name.ends_with('_') || name == "aten::resize_") {
    auto [arguments, rehearsed] = rehearse(op, given);
    for (size_t place = 0; place < given.size(); ++place) {
      if (!is_written(schema.arguments()[place])) continue;
      const auto tensors = tensors_of(given[place]), resized = tensors_of(arguments[place]);
      for (size_t each = 0; each < tensors.size(); ++each) {
        const Tensor &tensor = tensors[each], &model = resized[each];
        if (model.storage().nbytes() > tensor.storage().nbytes()) resize_storage(tensor, model.storage().nbytes());
        if (model.sizes() != tensor.sizes() || model.strides() != tensor.strides())
          tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
      }
    }
    for (size_t place = 0; place < results.size(); ++place) {
      if (is_written(schema.returns()[place])) continue;
      results[place] = map_tensors(rehearsed[place], [](const Tensor& model) {
        Storage storage(Storage::use_byte_size_t(), model.storage().nbytes(), &allocator, true);
        return laid_out_like(model, std::move(storage), DispatchKey::CUDA);
      });
    }
  }
  if (name == "aten::resize_") return results;
  auto freeze = [&](const Tensor& tensor) { return frozen(tensor, name); };
  auto node = [op, arguments = map_arguments(given, kCPU, freeze), outputs = map_arguments(results, kCPU, freeze)] {
    Stack stack = arguments;
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
    for (size_t place = 0; place < outputs.size(); ++place) {
      const auto targets = tensors_of(outputs[place]), computed = tensors_of(stack[place]);
      for (size_t each = 0; each < targets.size(); ++each) targets[each].copy_(computed.at(each));
    }
  };
  Lock lock(mutex);
  add_kernel(device.index());
  capture->graph->nodes.push_back(std::move(node));
  return results;
}

Graph& find_graph(int64_t id) {
  Lock lock(mutex);
  return *graphs.at(id);
}

// Gives the number of nodes.
int64_t launch_graph(int64_t id) {
  Graph& graph = find_graph(id);
  if (is_captured(current_streams[current])) refuse("CUDAGraph.replay");
  for (const auto& [is_freed, op] : graph.borrowed)
    TORCH_CHECK(!*is_freed, "CUDA error: an illegal memory access: ", op, " uses memory that was freed after its capture");
  timeline.run(graph.pool->device, graph.kernels);
  return graph.nodes.size();
}

void run_nodes(int64_t id, int64_t start, int64_t stop) {
  impl::ExcludeDispatchKeyGuard below(kAboveKernels | python_ks);
  for (Graph& graph = find_graph(id); start < stop; ++start) graph.nodes[start]();
}

}  // namespace
