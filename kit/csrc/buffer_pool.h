// Blocks of any size, cut from mappings of huge pages. A freed block joins its free neighbours, and stays resident.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <new>
#include <set>
#include <unordered_map>
#include <utility>

class BufferPool {
 public:
  static constexpr size_t kPage = 2 << 20;

  // Null if the system has no room. Linux maps downwards, so the highest gap that fits is the likeliest to be resident.
  void* take(size_t size) {
    size = round_up(size, kAlignment);
    auto gap = std::find_if(gaps_.rbegin(), gaps_.rend(), [=](auto& each) { return each.second >= size; });
    if (gap == gaps_.rend()) return grow(size) ? take(size) : nullptr;
    const uintptr_t start = gap->first + (gap->second -= size);
    if (gap->second == 0) gaps_.erase(start);
    blocks_[start] = size;
    for (uintptr_t page = round_down(start); page < start + size; page += kPage) {
      if (users_[page]++ == 0) idle_.erase(page);
    }
    return pointer(start);
  }

  // False if the block is not the pool's.
  bool give_back(void* block) try {
    const auto found = blocks_.extract(reinterpret_cast<uintptr_t>(block));
    if (!found) return false;
    const uintptr_t start = found.key();
    for (uintptr_t page = round_down(start); page < start + found.mapped(); page += kPage) {
      if (--users_[page] > 0) continue;
      users_.erase(page);
      idle_.insert(page);
    }
    add_gap(start, found.mapped());
    return true;
  } catch (const std::bad_alloc&) {
    return true;  // the block is lost, since an exception in a tensor's destructor would end the process
  }

  // Returns idle pages to the system, until no more than `pages` are resident or none is idle.
  void trim(size_t pages) {
    while (!idle_.empty() && used_pages() + idle_pages() > pages) {
      madvise(pointer(idle_.extract(idle_.begin()).value()), kPage, MADV_DONTNEED);
    }
  }

  // Unmaps every page that no block lies in.
  void release() {
    idle_.clear();
    for (auto [start, size] : std::exchange(gaps_, {})) {
      const uintptr_t end = start + size, first = round_up(start, kPage), last = round_down(end);
      if (first < last) munmap(pointer(first), last - first);
      add_gap(start, std::min(first, end) - start);
      if (first <= last) add_gap(last, end - last);
    }
  }

  size_t used_pages() const { return users_.size(); }
  size_t idle_pages() const { return idle_.size(); }

 private:
  static constexpr size_t kAlignment = 64, kLeastMapping = 64 << 20;  // pages that are never touched cost nothing

  static uintptr_t round_up(uintptr_t value, size_t step) { return (value + step - 1) / step * step; }
  static uintptr_t round_down(uintptr_t address) { return address / kPage * kPage; }
  static void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

  bool grow(size_t size) {
    size = round_up(std::max(size, kLeastMapping), kPage) + kPage;
    void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return false;
    madvise(mapping, size, MADV_HUGEPAGE);
    const uintptr_t start = reinterpret_cast<uintptr_t>(mapping), end = start + size;
    const uintptr_t first = round_up(start, kPage), last = round_down(end);
    if (first != start) {
      munmap(mapping, first - start);
      munmap(pointer(last), end - last);
    }
    add_gap(first, last - first);
    return true;
  }

  void add_gap(uintptr_t start, size_t size) try {
    if (size == 0) return;
    if (const auto next = gaps_.extract(start + size)) size += next.mapped();
    const auto gap = gaps_.emplace(start, size).first;
    if (gap == gaps_.begin()) return;
    if (auto& [before, length] = *std::prev(gap); before + length == start) {
      length += size;
      gaps_.erase(gap);
    }
  } catch (const std::bad_alloc&) {  // the range is lost: Python and `fork` call `release`, and can't catch this
  }

  std::map<uintptr_t, size_t> gaps_;              // the size of each free range, by its start
  std::unordered_map<uintptr_t, size_t> blocks_;  // the same for each block
  std::unordered_map<uintptr_t, int> users_;      // how many blocks lie in each page that has any
  std::set<uintptr_t> idle_;                      // resident pages that have none
};
