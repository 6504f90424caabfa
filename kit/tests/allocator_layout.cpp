// Compares what csrc/allocator.cpp assumes with the headers of a torch. Exits with the number of the first mismatch.
#include "../csrc/allocator.cpp"

#include <c10/core/Allocator.h>

#include <cstring>

static_assert(sizeof(c10::DataPtr) == sizeof(DataPtr) && sizeof(c10::Allocator) == sizeof(void*));
static_assert(std::is_same_v<decltype(&c10::Allocator::allocate), c10::DataPtr (c10::Allocator::*)(size_t)>);
static_assert(std::is_same_v<c10::DeleterFnPtr, Deleter>);

struct Derived : c10::Allocator {
  virtual void next() {}  // takes the first slot after torch's
};

// Where a virtual method lies in `Methods`. Its pointer holds that offset, on x86-64 with the lowest bit set.
template <typename Method>
size_t offset_of(Method method) {
  size_t offset;
  std::memcpy(&offset, &method, sizeof offset);
  return offset / 2 * 2 + offsetof(Methods, destructors);
}

int main() {
  char data, context;
  const c10::DataPtr theirs(&data, &context, [](void*) {}, c10::Device(c10::kCPU));
  DataPtr seen;
  std::memcpy(&seen, static_cast<const void*>(&theirs), sizeof seen);
  if (seen.data != &data || seen.context != &context || seen.deleter != theirs.get_deleter()) return 1;
  if (offset_of(&c10::Allocator::allocate) != offsetof(Methods, allocate)) return 2;
  if (offset_of(&c10::Allocator::is_simple_data_ptr) != offsetof(Methods, is_simple_data_ptr)) return 3;
  if (offset_of(&c10::Allocator::raw_deleter) != offsetof(Methods, raw_deleter)) return 4;
  if (offset_of(&Derived::next) > sizeof(Methods)) return 5;
}
