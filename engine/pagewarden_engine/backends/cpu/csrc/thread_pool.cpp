#include "thread_pool.h"

#include <chrono>
#include <stdexcept>

namespace pagewarden {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough for a task to end, and to bridge the gaps between a step's operations.
constexpr std::chrono::microseconds kSpinTime{300};

// Polls for about a microsecond.
template <class F>
bool poll(const F& ready) {
  for (int i = 0; i < 32; ++i) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
  }
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : ranges_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    ++job_;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

Index ThreadPool::Range::claim(bool from_front) {
  std::uint64_t seen = bounds.load();
  while (true) {
    const Index first = seen >> 32, end = seen & 0xffffffff;
    if (first == end) return -1;
    if (bounds.compare_exchange_weak(seen, from_front ? seen + (1ull << 32) : seen - 1)) {
      return from_front ? first : end - 1;
    }
  }
}

void ThreadPool::run(Index tasks, const void* context, Function function) {
  if (tasks <= 1 || workers_.empty()) {
    for (Index task = 0; task < tasks; ++task) function(context, task, 0);
    return;
  }
  if (tasks > INT32_MAX) throw std::invalid_argument("the operation is too large");
  function_ = function;
  context_ = context;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (Index thread = 0; thread < size(); ++thread) {
    const std::uint64_t first = tasks * thread / size(), end = tasks * (thread + 1) / size();
    ranges_[thread].bounds.store(first << 32 | end, std::memory_order_release);
  }
  ++job_;
  if (sleepers_ > 0) {
    // Passing through the mutex lets a worker that has just checked job_ reach its wait.
    mutex_.lock();
    mutex_.unlock();
    wake_.notify_all();
  }
  work(0);
  await_tasks();
}

// Only this thread can start the next job, and a yield may cost it a whole time slice. So it keeps
// its core unless the wait is long enough to suggest that a worker needs one.
void ThreadPool::await_tasks() {
  const auto patience = Clock::now() + kSpinTime;
  while (!poll([this] { return unfinished_ == 0; })) {
    if (Clock::now() > patience) std::this_thread::yield();
  }
}

void ThreadPool::work(int thread) {
  Index finished = 0;
  for (int i = 0; i < size(); ++i) {
    Range& range = ranges_[(thread + i) % size()];
    for (Index task; (task = range.claim(i == 0)) >= 0; ++finished) {
      function_(context_, task, thread);
    }
  }
  if (finished > 0) unfinished_ -= finished;
}

void ThreadPool::serve(int thread) {
  while (true) {
    const std::uint64_t job = job_;
    if (stopping_) return;
    work(thread);
    await_job(job);
  }
}

void ThreadPool::await_job(std::uint64_t last_seen) {
  const auto arrived = [&] { return job_ != last_seen; };
  const auto bedtime = Clock::now() + kSpinTime;
  while (Clock::now() < bedtime) {
    if (poll(arrived)) return;
    std::this_thread::yield();  // holding no task, this is the best time to lose the core
  }
  std::unique_lock lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, arrived);
  --sleepers_;
}

}  // namespace pagewarden
