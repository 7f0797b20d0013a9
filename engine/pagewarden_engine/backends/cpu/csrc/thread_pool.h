#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/kernels.h"

namespace pagewarden {

// Each thread works through its own range of a job's tasks, then takes from the ends of the
// others'. A job is over when its tasks are, so nobody waits for a thread that holds none.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // the caller of run counts as one
  ~ThreadPool();

  int size() const { return static_cast<int>(ranges_.size()); }

  // Calls f(task, thread) for each task, and returns when all have. f must not throw.
  template <class F>
  void run(Index tasks, const F& f) {
    run(tasks, &f, [](const void* context, Index task, int thread) {
      (*static_cast<const F*>(context))(task, thread);
    });
  }

 private:
  using Function = void (*)(const void* context, Index task, int thread);

  struct alignas(128) Range {
    std::atomic<std::uint64_t> bounds{0};  // first << 32 | end
    Index claim(bool from_front);          // -1 when empty
  };

  void run(Index tasks, const void* context, Function function);
  void work(int thread);
  void await_tasks();
  void serve(int thread);
  void await_job(std::uint64_t last_seen);
  void stop();

  std::vector<Range> ranges_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable wake_;

  // Read only while holding a claimed task, which keeps the next job from starting.
  alignas(128) Function function_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<std::uint64_t> job_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<Index> unfinished_{0};
};

}  // namespace pagewarden
