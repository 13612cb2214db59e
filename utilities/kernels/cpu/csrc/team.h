// How the threads of one step share each loop.
//
// A thread works through its own run of tasks, so that it reads memory in order, then helps with the others' runs.
// A loop ends when its tasks are done, not when every thread has arrived: unlike a barrier, that does not wait for a
// thread that has lost its core to the JVM or to another worker.
#pragma once

#include <sched.h>

#include <atomic>
#include <vector>

#include "simd.h"

struct alignas(64) Counter {
  std::atomic<Index> value{0};
};

// One thread's place in the team. Every member must make the same sequence of `share` calls.
// A member may be many loops behind, so outside a task it must read nothing that a later loop overwrites.
class Team {
 public:
  // Per loop: one counter of finished tasks, then one of claimed tasks for each member.
  static std::vector<Counter> counters_for(Index loops, Index size) { return std::vector<Counter>(loops * (size + 1)); }

  Team(std::vector<Counter>& counters, Index member, Index size)
      : counters_(counters.data()), end_(counters_ + counters.size()), member_(member), size_(size) {}

  Index size() const { return size_; }

  // Calls `body(task)` for each task on some member, and returns when all of them are done.
  template <class Body>
  void share(Index tasks, Body body) {
    if (counters_ + size_ >= end_) __builtin_trap();  // there are more loops than `counters_for` was told of
    std::atomic<Index>& finished = counters_[0].value;
    Index mine = 0;
    for (Index offset = 0; offset < size_; ++offset) {
      const Index owner = (member_ + offset) % size_;
      const Index begin = tasks * owner / size_, length = tasks * (owner + 1) / size_ - begin;
      std::atomic<Index>& claimed = counters_[1 + owner].value;
      while (claimed.load(std::memory_order_relaxed) < length) {
        const Index task = claimed.fetch_add(1, std::memory_order_relaxed);
        if (task >= length) break;
        body(begin + task);
        ++mine;
      }
    }
    if (mine) finished.fetch_add(mine, std::memory_order_release);
    for (Index spins = 0; finished.load(std::memory_order_acquire) < tasks; ++spins) {
      if (spins < kSpinsBeforeYield) relax();
      else sched_yield();
    }
    counters_ += size_ + 1;
  }

 private:
  static constexpr Index kSpinsBeforeYield = 2000;

  Counter *counters_, *end_;
  Index member_, size_;
};
