#include "thread_pool.h"

#include <new>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace {

// Waits a moment, and now and then offers the core to whoever else needs it.
void relax(unsigned& spins) {
  if (++spins % 256 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  _mm_pause();
#endif
}

}  // namespace

void flush_subnormals_to_zero() {
#if defined(__x86_64__)
  constexpr unsigned kFlushResults = 0x8000, kFlushInputs = 0x0040;
  _mm_setcsr(_mm_getcsr() | kFlushResults | kFlushInputs);
#endif
}

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back(&ThreadPool::serve, this, thread);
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
    awake_ = false;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void ThreadPool::set_awake(bool awake) {
  {
    const std::lock_guard lock(mutex_);
    awake_ = awake;
  }
  if (awake) wake_.notify_all();
}

void ThreadPool::run(int count, const void* body, Call call) {
  if (count == 1) return call(body, 0, 0);
  body_ = body;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = size() - 1; thread >= 0; --thread) {
    const uint64_t first = uint64_t(count) * thread / size();
    const uint64_t end = uint64_t(count) * (thread + 1) / size();
    shares_[thread].range.store(first << 32 | end, std::memory_order_release);
  }
  take_work(0);
  for (unsigned spins = 0; unfinished_.load(std::memory_order_acquire);) relax(spins);
  if (out_of_memory_.load(std::memory_order_relaxed)) throw std::bad_alloc();
}

bool ThreadPool::take_work(int thread) {
  int done = 0;
  for (int offset = 0; offset < size(); ++offset) {
    auto& share = shares_[(thread + offset) % size()].range;
    uint64_t range = share.load(std::memory_order_relaxed);
    while (uint32_t(range >> 32) < uint32_t(range)) {
      const bool own = offset == 0;
      const uint64_t rest = own ? range + (uint64_t(1) << 32) : range - 1;
      if (!share.compare_exchange_weak(range, rest, std::memory_order_acquire,
                                       std::memory_order_relaxed)) {
        continue;
      }
      try {
        call_(body_, own ? uint32_t(range >> 32) : uint32_t(rest), thread);
      } catch (const std::bad_alloc&) {
        out_of_memory_.store(true, std::memory_order_relaxed);
      }
      ++done;
      range = rest;
    }
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
  return done;
}

void ThreadPool::serve(int thread) {
  flush_subnormals_to_zero();
  for (;;) {
    for (unsigned spins = 0; awake_.load(std::memory_order_relaxed);) {
      if (!take_work(thread)) relax(spins);
    }
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return awake_ || stopping_; });
    if (stopping_) return;
  }
}
