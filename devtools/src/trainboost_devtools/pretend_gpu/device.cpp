// A simulated CUDA device: "cuda:N" tensors whose memory is the host's.
// Each op runs its CPU kernel on a view of that memory, after the checks that a GPU would make.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <ATen/ops/where.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <set>

#include "graphs.h"

using std::optional;

namespace {

C10_REGISTER_GUARD_IMPL(CUDA, PretendGuard);

struct PretendHooks : at::CUDAHooksInterface {
  PretendHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return pretend_device_count; }
  int getNumGPUs() const override { return pretend_device_count; }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return at::detail::getDefaultCPUGenerator(); }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};
using HooksRegisterer = at::RegistererCUDAHooksRegistry;
// Preferred, because a CUDA build has registered hooks of its own.
HooksRegisterer hooks(
    "CUDAHooks", REGISTRY_PREFERRED, at::CUDAHooksRegistry(), HooksRegisterer::DefaultCreator<PretendHooks>);

// DDP insists on one for its device.
struct PretendTimer : c10d::Timer {
  PretendTimer(Device) {}
  optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
using TimerRegisterer = c10d::RegistererTimerRegistry;
TimerRegisterer timer(kCUDA, REGISTRY_PREFERRED, c10d::TimerRegistry(), TimerRegisterer::DefaultCreator<PretendTimer>);

Device device_of(const std::vector<IValue>& arguments) {
  optional<Device> found;
  for (const auto& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().is_cuda()) found = argument.toDevice();
    map_tensors(argument, [&](const Tensor& tensor) {
      if (tensor.is_cuda() && !found) found = tensor.device();
      return tensor;
    });
  }
  return found && found->has_index() ? *found : Device(kCUDA, current);
}

// Whether the op's result, or the size of it, has to come back to the host.
bool reads_back(const std::string& name, const std::vector<IValue>& arguments) {
  static const std::set<std::string> always = {
      "aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::bincount",  "aten::equal",
      "aten::_unique",             "aten::_unique2", "aten::unique_dim",   "aten::unique_consecutive"};
  if (name == "aten::repeat_interleave") return arguments.back().isNone();
  if (name == "aten::_grouped_mm") return arguments[0].toTensor().scalar_type() != kBFloat16;
  return always.count(name);
}

// Whether it copies between the device and pageable memory. `x[index] = 1.0` uploads the number.
bool copies_pageable(const std::string& name, const Stack& given) {
  if (name == "aten::_index_put_impl_") {
    const auto indices = tensors_of(given[1]);
    return given[2].toTensor().is_cpu() && (given[3].toBool() || indices.at(0).scalar_type() != kBool);
  }
  if (name != "aten::copy_" && name != "aten::_foreach_copy_") return false;
  for (const IValue& side : {given[0], given[1]})
    for (const Tensor& tensor : tensors_of(side))
      if (tensor.is_cpu() && tensor.numel() && !is_pinned(tensor)) return true;
  return false;
}

void run_on_host(const OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  const size_t count = schema.arguments().size();
  const std::vector<IValue> given = torch::jit::pop(*stack, count);
  const Device device = device_of(given);
  const bool copies = name == "aten::copy_" || name == "aten::_foreach_copy_";
  const bool indexes = name == "aten::index" || name == "aten::_index_put_impl_";
  // Putting one number under a mask is a masked fill.
  const bool fills = name == "aten::_index_put_impl_" && given[2].toTensor().is_cpu() && !given[3].toBool();
  const bool views = count && schema.arguments()[0].alias_info() && !is_written(schema.arguments()[0]) &&
      given[0].isTensor() && schema.returns().size() == 1 && schema.returns()[0].alias_info();
  bool waits = reads_back(name, given);
  std::vector<std::pair<Tensor, Tensor>> written;
  for (size_t place = 0; place < count; ++place) {
    const bool writes = is_written(schema.arguments()[place]), is_index = indexes && place == 1;
    auto to_host = [&](const Tensor& tensor) {
      if (tensor.device() != device) {
        TORCH_CHECK(
            copies || (tensor.is_cpu() && ((tensor.dim() == 0 && !writes) || is_index)),
            "Expected all tensors to be on the same device, but found at least two devices, ", device, " and ",
            tensor.device(), "! (", name, ")");
        waits |= tensor.is_cpu() && tensor.numel() && (copies ? !given[2].toBool() : tensor.dim() > 0);
      }
      waits |= is_index && !fills && tensor.scalar_type() == kBool;
      Tensor view = host_view(tensor);
      if (writes && tensor.is_cuda()) written.emplace_back(tensor, view);
      return view;
    };
    stack->push_back(given[place].isDevice() ? IValue(Device(kCPU)) : map_tensors(given[place], to_host));
  }
  const bool launches = name != "aten::resize_", records = !views && is_captured(current_streams[device.index()]);
  if (pretend_watcher) pretend_watcher(name.c_str(), launches, 0);
  if (!records) timeline.run(device.index(), launches);
  if (waits) wait_until(timeline.done_at(device.index()), name.c_str(), records);
  if (records) {
    if (copies_pageable(name, given)) refuse(name + " between the device and host memory that isn't pinned");
    torch::jit::drop(*stack, count);
    written.clear();
    for (IValue& result : record_op(op, given, device)) stack->push_back(std::move(result));
  } else {
    impl::ExcludeDispatchKeyGuard below(kAboveKernels);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  for (auto& [tensor, view] : written) {  // an op may resize its output
    const bool moved = tensor.storage().data() != view.storage().data();
    if (moved) tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(device_storage(view.storage(), tensor.device()));
    if (moved || tensor.sizes() != view.sizes() || tensor.strides() != view.strides())
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
  }
  auto to_device = [&](const Tensor& tensor) {
    const bool is_view = views && tensor.storage().data() == given[0].toTensor().storage().data();
    return is_view ? laid_out_like(tensor, given[0].toTensor().storage(), DispatchKey::CUDA) : device_view(tensor, device);
  };
  auto result = stack->end() - schema.returns().size();
  for (const auto& returned : schema.returns()) {
    auto source = std::find_if(schema.arguments().begin(), schema.arguments().end(), [&](const Argument& argument) {
      return is_written(returned) && argument.alias_info() && *argument.alias_info() == *returned.alias_info();
    });
    *result = source != schema.arguments().end() ? given[source - schema.arguments().begin()] : map_tensors(*result, to_device);
    ++result;
  }
}

Tensor empty(IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout>, optional<Device> device, optional<bool>,
             optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype, optional<Layout>,
                     optional<Device> device, optional<bool>) {
  OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, keys, dtype_or_default(dtype));
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(storage);
  if (strides.size() == sizes.size()) {
    inner->set_sizes_and_strides(sizes, strides, offset);
  } else {
    inner->set_sizes_contiguous(sizes);
    inner->set_storage_offset(offset);
  }
  return tensor;
}

// One launch, as on a GPU. Left to itself, torch would take the many ops of its "math" back end.
Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const optional<Tensor>& given_mask,
              double dropout, bool is_causal, optional<double> scale, bool groups_heads) {
  optional<Tensor> mask = given_mask && given_mask->defined() ? given_mask : std::nullopt;
  if (mask && mask->scalar_type() == kBool) mask = at::where(*mask, 0.0, -INFINITY).to(query.scalar_type());
  bool fuses = query.dim() == 4 && dropout == 0 && query.sym_size(3) == value.sym_size(3) && query.sym_numel() > 0 &&
      (groups_heads || query.sym_size(1) == key.sym_size(1)) && query.sym_size(0) == key.sym_size(0) &&
      (!mask || (mask->dim() % 2 == 0 && !mask->requires_grad()));
  for (const Tensor& each : {query, key, value}) fuses = fuses && each.sym_stride(3) == 1;
  if (fuses)
    return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, is_causal, mask, scale));
  return std::get<0>(
      at::_scaled_dot_product_attention_math(query, key, value, mask, dropout, is_causal, {}, scale, groups_heads));
}

struct Quiet : WarningHandler {
  void process(const Warning&) override {}
};

}  // namespace

TORCH_LIBRARY(pretend, library) {
  library.def("host_view", host_view);
  library.def("resize_storage", resize_storage);
  library.def("frozen", frozen);
  library.def("zeroed", zeroed);
  library.def("begin_capture", begin_capture);
  library.def("end_capture", end_capture);
  library.def("add_kernel", [] { return add_kernel(current); });
  library.def("refuse", [](std::string what) { refuse(what); });
  library.def("launch_graph", launch_graph);
  library.def("run_nodes", run_nodes);
}

extern "C" void pretend_drop_graph(int64_t id) { drop_graph(id); }

extern "C" int64_t pretend_current_stream(int device) { return current_streams[device]; }

extern "C" int pretend_is_capturing() { return is_captured(current_streams[current]); }

// For a kernel that Python stands in for. False if it is to be captured.
extern "C" int pretend_runs_now() {
  if (pretend_is_capturing()) return false;
  timeline.run(current, 1);
  return true;
}

extern "C" int pretend_exchange_device(int index) {
  int before = current;
  if (index >= 0) current = index;
  return before;
}

// Call it once torch is imported. The registrations last as long as the process.
extern "C" void pretend_take_over() {
  Quiet quiet;  // torch warns of each kernel that is replaced
  WarningUtils::WarningHandlerGuard silence(&quiet);
  auto open = [](const char* space, DispatchKey key) {
    return new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
  };
  auto on_host = [] { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); };
  SetAllocator(kCUDA, &allocator, 1);
  open("_", DispatchKey::CUDA)->fallback(on_host());

  // The fallback doesn't reach an op with a CUDA kernel, or with a composite that calls CUDA code or takes many launches.
  auto *aten = open("aten", DispatchKey::CUDA), *collectives = open("c10d", DispatchKey::CUDA);
  for (const auto& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(name);
    auto has = [&](DispatchKey key) { return op && op->hasKernelForDispatchKey(key); };
    auto* library = name.getNamespace() == "aten" ? aten : name.getNamespace() == "c10d" ? collectives : nullptr;
    if (library && (has(DispatchKey::CUDA) || (has(DispatchKey::CPU) && !has(DispatchKey::CompositeImplicitAutograd))))
      library->impl(toString(name).c_str(), on_host());
  }
  for (const char* name : {"copy_", "_grouped_mm", "_foreach_copy_"}) aten->impl(name, on_host());

  // These make or view memory, and launch nothing.
  aten->impl("empty.memory_format", empty);
  aten->impl("empty_strided", empty_strided);
  aten->impl("as_strided", at::native::as_strided_tensorimpl);
  aten->impl("view", at::native::view);
  aten->impl("unfold", at::native::unfold);
  aten->impl("_reshape_alias", at::native::_reshape_alias);
  aten->impl("set_.source_Storage", at::native::set_);
  aten->impl("set_.source_Tensor", at::native::set_tensor_);
  aten->impl("set_.source_Storage_storage_offset", set_storage);
  aten->impl("record_stream", [](Tensor&, Stream) {});

  open("aten", DispatchKey::CPU)->impl("is_pinned", TORCH_FN(is_pinned));
  aten->impl("scaled_dot_product_attention", attend);
  open("aten", DispatchKey::AutogradCUDA)->impl("scaled_dot_product_attention", attend);
}
