// Streams, events, the device's clock, and which streams are being captured.
// Outside a capture every kernel has run by the time that its launch returns. Only the clock lets a device lag.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <thread>

constexpr int kMostDevices = 16;

// Python reads and writes these through ctypes.
extern "C" {
int pretend_device_count = 1;
double pretend_kernel_seconds = 0;
int pretend_sync_debug_mode = 0;
void (*pretend_watcher)(const char* op, int launches, int waits) = nullptr;
}

namespace {

using namespace c10;

thread_local DeviceIndex current = 0;
thread_local StreamId current_streams[kMostDevices] = {};  // 0 is the default stream
std::recursive_mutex mutex;                                // never held while Python is called
using Lock = std::lock_guard<std::recursive_mutex>;

// A wait skips to the time at which the device is done, so that a slow one costs a test nothing.
struct Clock {
  double skipped = 0, busy_until[kMostDevices] = {};

  double now() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count() + skipped;
  }
  double done_at(DeviceIndex device) const { return std::max(now(), busy_until[device]); }
  void skip_to(double time) { skipped += std::max(0.0, time - now()); }
  void run(DeviceIndex device, int64_t kernels) {
    if (pretend_kernel_seconds) busy_until[device] = done_at(device) + kernels * pretend_kernel_seconds;
  }
} timeline;

// For each stream, how many of its launches come before some point.
using Progress = std::map<StreamId, int64_t>;
struct Graph;

struct Capture {
  int64_t id;
  Graph* graph;
  StreamId origin;
  std::string error_mode;
  std::thread::id thread = std::this_thread::get_id();
  std::map<StreamId, Progress> streams = {{origin, {}}};
  bool is_invalid = false;
};
std::optional<Capture> capture;
std::atomic<bool> any_capture = false;

bool is_captured(StreamId stream) {
  if (!any_capture) return false;
  Lock lock(mutex);
  return capture && capture->streams.count(stream);
}

[[noreturn]] void invalidate(const std::string& why) {
  Lock lock(mutex);
  if (capture) capture->is_invalid = true;
  TORCH_CHECK(false, "CUDA error: ", why);
}

[[noreturn]] void refuse(const std::string& what) {
  invalidate("operation not permitted when stream is capturing (" + what + ")");
}

// Asking after other streams is refused too, in the threads that the capture's error mode names.
void check_may_ask(const char* what, bool is_about_capture) {
  if (!any_capture) return;
  Lock lock(mutex);
  if (!capture) return;
  const bool is_own_thread = capture->thread == std::this_thread::get_id();
  if (is_about_capture || capture->error_mode == "global" || (capture->error_mode == "thread_local" && is_own_thread))
    refuse(what);
}

void wait_until(double time, const char* what, bool is_about_capture) {
  const std::string_view name = what;
  if (pretend_sync_debug_mode && name != "synchronize" && name != "Event.synchronize") {  // torch overlooks those
    TORCH_CHECK(pretend_sync_debug_mode == 1, "called a synchronizing CUDA operation");
    TORCH_WARN("called a synchronizing CUDA operation");
  }
  check_may_ask(what, is_about_capture);
  timeline.skip_to(time);
  if (pretend_watcher) pretend_watcher(what, 0, 1);
}

struct Marker {
  double time = 0;
  int64_t capture = 0;
  Progress progress;
};

struct PretendGuard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return pretend_device_count; }
  Device getDevice() const override { return Device(kCUDA, current); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < pretend_device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }

  Device indexed(Device device) const { return device.has_index() ? device : getDevice(); }
  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, indexed(device), current_streams[indexed(device).index()]);
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, indexed(device)); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<StreamId> last = 0;
    return Stream(Stream::UNSAFE, indexed(device), ++last);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }

  static Marker& marker(void* event) { return *static_cast<Marker*>(event); }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete static_cast<Marker*>(event); }
  void record(void** event, const Stream& stream, const DeviceIndex, const EventFlag) const override {
    if (!*event) *event = new Marker;
    marker(*event) = {timeline.done_at(stream.device_index())};
    if (!is_captured(stream.id())) return;
    Lock lock(mutex);
    marker(*event) = {0, capture->id, capture->streams[stream.id()]};
  }
  // A stream that waits for a captured event joins the capture.
  void block(void* event, const Stream& stream) const override {
    if (!event || !any_capture) return;
    Lock lock(mutex);
    if (!capture || marker(event).capture != capture->id) {
      if (is_captured(stream.id())) invalidate("dependency created on uncaptured work in another stream");
      return;
    }
    if (!stream.id()) invalidate("operation would make the legacy stream depend on a capturing stream");
    Progress& progress = capture->streams[stream.id()];
    for (auto [other, launches] : marker(event).progress) progress[other] = std::max(progress[other], launches);
  }
  bool queryEvent(void* event) const override {
    if (!event) return true;
    check_may_ask("Event.query", marker(event).capture);
    return marker(event).time <= timeline.now();
  }
  bool queryStream(const Stream& stream) const override {
    check_may_ask("Stream.query", is_captured(stream.id()));
    return timeline.busy_until[stream.device_index()] <= timeline.now();
  }
  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end), "Both events must be completed before calculating elapsed time.");
    return 1000 * (marker(end).time - marker(start).time);
  }
  void synchronizeStream(const Stream& stream) const override {
    wait_until(timeline.done_at(stream.device_index()), "Stream.synchronize", is_captured(stream.id()));
  }
  void synchronizeEvent(void* event) const override {
    if (event) wait_until(marker(event).time, "Event.synchronize", marker(event).capture);
  }
  void synchronizeDevice(const DeviceIndex device) const override {
    wait_until(timeline.done_at(device < 0 ? current : device), "synchronize", true);
  }
};

}  // namespace
