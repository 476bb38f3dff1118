#include "runtime/pool.h"

#include <pthread.h>
#include <sched.h>

#include <chrono>
#include <stdexcept>

namespace kt {
namespace {

using Clock = std::chrono::steady_clock;

// Spinning answers fastest, but starves others where cores are shared: soon yield, then sleep.
constexpr auto kYieldAfter = std::chrono::microseconds(20);
constexpr auto kSleepAfter = std::chrono::milliseconds(2);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns false if kSleepAfter passes first.
template <class Ready>
bool spin_until(Ready ready) {
  for (Clock::time_point start;;) {
    for (int i = 0; i < 32; ++i) {
      if (ready()) return true;
      relax();
    }
    const auto now = Clock::now();
    if (start == Clock::time_point()) start = now;
    if (now - start > kSleepAfter) return false;
    if (now - start > kYieldAfter) sched_yield();
  }
}

// A refusal, say after the container's CPUs changed, only costs speed.
void pin_to(int cpu) {
  if (cpu < 0 || cpu >= CPU_SETSIZE) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  pthread_setaffinity_np(pthread_self(), sizeof set, &set);
}

}  // namespace

Pool::Pool(std::vector<Seat> seats) : seats_(std::move(seats)), runs_(seats_.size()) {
  if (seats_.empty()) throw std::invalid_argument("a pool needs a seat");
  for (int worker = 0; worker < workers(); ++worker) {
    const int node = seats_[worker].node;
    if (node == nodes() + 1) first_worker_.push_back(worker);
    if (node < 0 || node != nodes()) throw std::invalid_argument("seats must be sorted by node");
  }
  first_worker_.push_back(workers());
  even_starts_.resize(first_worker_.size());
  try {
    for (int worker = 1; worker < workers(); ++worker) {
      threads_.emplace_back(&Pool::serve, this, worker);
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    const std::lock_guard lock(sleep_mutex_);
    stopping_ = true;
    ++job_;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

int Pool::Run::take(bool from_end) {
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  while (uint32_t(seen) < uint32_t(seen >> 32)) {
    const uint64_t rest = from_end ? seen - (uint64_t(1) << 32) : seen + 1;
    if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) {
      return from_end ? int(rest >> 32) : int(uint32_t(seen));
    }
  }
  return -1;
}

void Pool::drain(int owner, int worker) {
  int done = 0;
  for (int task; (task = runs_[owner].take(owner != worker)) >= 0; ++done) {
    call_(body_, task, worker);
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

// Drains the runs of [first_owner, end_owner), beginning with the worker's own.
void Pool::work(int worker, int first_owner, int end_owner) {
  int owner = worker;
  do {
    drain(owner, worker);
    if (++owner == end_owner) owner = first_owner;
  } while (owner != worker && unfinished_.load(std::memory_order_relaxed) > 0);
}

void Pool::dispatch(std::span<const int> starts, const void* body, Call call) {
  const int count = starts.back();
  if (count <= 1 || workers() == 1) {
    for (int task = 0; task < count; ++task) call(body, task, 0);
    return;
  }
  body_ = body, call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int node = 0; node < nodes(); ++node) {
    const uint64_t first = starts[node], tasks = starts[node + 1] - starts[node];
    const int seats = workers_on(node);
    for (int i = 0; i < seats; ++i) {
      const uint64_t begin = first + tasks * i / seats, end = first + tasks * (i + 1) / seats;
      runs_[first_worker_[node] + i].bounds.store(begin | end << 32, std::memory_order_release);
    }
  }
  ++job_;
  if (sleepers_ > 0) {
    const std::lock_guard lock(sleep_mutex_);
    wake_.notify_all();
  }
  // Only the caller crosses nodes, after its own: that is enough for every job to end.
  work(0, 0, workers());
  while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void Pool::wait_for_job(uint64_t seen) {
  const auto arrived = [&] { return job_ != seen; };
  if (spin_until(arrived)) return;
  std::unique_lock lock(sleep_mutex_);
  ++sleepers_;
  wake_.wait(lock, arrived);
  --sleepers_;
}

void Pool::serve(int worker) {
  pthread_setname_np(pthread_self(), "ktrt-worker");
  const auto [node, cpu] = seats_[worker];
  pin_to(cpu);
  for (uint64_t seen = job_; !stopping_; seen = job_) {
    work(worker, first_worker_[node], first_worker_[node + 1]);
    wait_for_job(seen);
  }
}

}  // namespace kt
