// Shares a loop among threads that may lose their core at any moment to the event loop.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

class ThreadPool {
 public:
  // The thread that calls parallel_for is one of the `threads`.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return int(shares_.size()); }

  // Awake, the other threads spin between loops. Asleep, they use no CPU and take no work.
  void set_awake(bool awake);

  // Calls body(index, thread) for each index below `count`. It waits for the work and not for the
  // threads, so one that is off its core delays nobody unless it holds an index.
  template <class Body>
  void parallel_for(int count, const Body& body) {
    run(count, &body, [](const void* body, int index, int thread) {
      (*static_cast<const Body*>(body))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int index, int thread);

  // A thread's own run of indexes, as first << 32 | end. It takes them from the front, so that it
  // reads memory in order, and a thread with none left takes from the back.
  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};
  };

  void run(int count, const void* body, Call call);
  bool take_work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  // Read only by a thread that holds an index, and the loop cannot end until it is done.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  std::atomic<bool> out_of_memory_{false};
  alignas(64) std::atomic<bool> awake_{false};
  bool stopping_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Subnormal numbers slow some CPUs a hundredfold. Every thread that computes calls this first.
void flush_subnormals_to_zero();
