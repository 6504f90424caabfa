// A caching allocator for torch's CPU tensors. It wraps torch's own, which serves whatever the pool should not.
//
// It needs no header of torch's, so that one build fits several versions. tests/allocator_layout.cpp compares the
// structs below with those headers, and `pool_install` with the torch that is running.
#ifdef __linux__

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "buffer_pool.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

using Deleter = void (*)(void*);

struct DataPtr {
  void* data;
  Deleter deleter;
  void* context;
  int64_t device;
};

// The virtual table of c10::Allocator. An allocator points at `destructors`.
struct Methods {
  void *type_info[2], *destructors[2];
  DataPtr (*allocate)(void* self, size_t size);
  void* is_simple_data_ptr;
  Deleter (*raw_deleter)(void* self);
  void* others[4];
};

// In the order of the kit's compat/cpu_allocator.py.
struct Torch {
  void** (*current_allocator)();
  void** (*default_allocator)();
  void (*set_allocator)(void* allocator, uint8_t priority);
  void* is_simple_data_ptr;
  bool (*is_profiling_memory)();
  int (*backward_id)();
};

constexpr size_t kLeastSize = 128 << 10, kMostSize = size_t(1) << 48;  // malloc reuses smaller blocks well
constexpr std::chrono::seconds kQuietTime{10};

Torch torch;
Methods stock, ours;
void* allocator = ours.destructors;

BufferPool& pool = *new BufferPool;  // never destroyed, since tensors may be freed during exit
std::mutex mutex;
size_t peak_pages;  // the most in use during a pass: the pool keeps no more than these
bool was_used, has_timer;
std::atomic<bool> is_in_pass, is_training;
thread_local bool runs_model;

void release() {
  pool.release();
  peak_pages = 0;
}

// Nothing tells us that a hand-written loop is over, or that a step has raised. So an unused pool empties by itself.
void* release_when_quiet(void*) {
  while (true) {
    std::this_thread::sleep_for(kQuietTime);
    std::lock_guard lock(mutex);
    if (std::exchange(was_used, false)) continue;
    release();
    has_timer = false;
    return nullptr;
  }
}

void after_use() {
  pool.trim(peak_pages);
  was_used = true;
  if (pthread_t timer; !has_timer && pthread_create(&timer, nullptr, release_when_quiet, nullptr) == 0) {
    pthread_detach(timer);
    has_timer = true;
  }
}

void free_block(void* block) {
  std::unique_lock lock(mutex);
  if (pool.give_back(block)) return after_use();
  lock.unlock();
  stock.raw_deleter(&allocator)(block);  // oneDNN frees all its blocks here, pooled or not
}

void* take_block(size_t size) {
  std::lock_guard lock(mutex);
  void* block = pool.take(size);
  if (!block) release();  // torch's allocator then tries, and raises its usual error
  // Between passes, the user's tensors may borrow idle pages, but don't make the pool keep more.
  if (is_in_pass || torch.backward_id() != -1) peak_pages = std::max(peak_pages, pool.used_pages());
  after_use();
  return block;
}

DataPtr allocate(void* self, size_t size) {
  const bool is_pooled = size >= kLeastSize && size < kMostSize && runs_model && (is_in_pass || is_training);
  void* block = is_pooled && !torch.is_profiling_memory() ? take_block(size) : nullptr;
  if (!block) return stock.allocate(self, size);
  return {block, free_block, block, stock.allocate(self, 0).device};
}

// Idle pages go first, or the child would keep a copy of each that the parent writes to again.
void before_fork() {
  mutex.lock();
  release();
}

void in_child() {
  runs_model = has_timer = false;
  mutex.unlock();
}

}  // namespace

// False, with nothing changed, if another allocator is in place or torch's layouts have changed.
EXPORTED bool pool_install(const Torch* functions) {
  std::lock_guard lock(mutex);
  torch = *functions;
  void** current = torch.current_allocator();
  if (current == &allocator) return true;
  if (current != torch.default_allocator()) return false;
  ours = stock = *reinterpret_cast<Methods*>(static_cast<char*>(*current) - sizeof stock.type_info);
  if (stock.is_simple_data_ptr != torch.is_simple_data_ptr) return false;
  const DataPtr probe = stock.allocate(current, 1);
  if (probe.context != probe.data || probe.deleter != stock.raw_deleter(current)) return false;
  probe.deleter(probe.context);
  ours.allocate = allocate;
  ours.raw_deleter = [](void*) { return free_block; };
  pthread_atfork(before_fork, [] { mutex.unlock(); }, in_child);
  torch.set_allocator(&allocator, 0);
  return true;
}

EXPORTED void pool_begin_pass() { runs_model = is_in_pass = true; }

// Outside a pass, the pool serves and keeps memory only while a model is training.
EXPORTED void pool_set_state(bool in_pass, bool training) {
  std::lock_guard lock(mutex);
  is_in_pass = in_pass;
  is_training = training;
  // The addresses stay, so that the results that a user keeps from many passes share their pages.
  if (!in_pass && !training) pool.trim(peak_pages = 0);
}

EXPORTED void pool_release() {
  std::lock_guard lock(mutex);
  release();
}

EXPORTED size_t pool_idle_bytes() {
  std::lock_guard lock(mutex);
  return pool.idle_pages() * BufferPool::kPage;
}

#endif
