// Predicts a pool of many workers from one core. Each job's real tasks run in turn, are timed, and
// are then dealt out as the pool would deal them.
//
// A job's ideal time is the larger of its bytes over the bandwidth and its tasks' time over the
// workers. Its predicted time is the larger of the busiest node's bytes over that node's bandwidth
// and the busiest worker's time, plus a barrier. Time between jobs is predicted whole.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace kt {

class Simulation {
 public:
  struct Seconds {
    double ideal = 0, predicted = 0;
    double serial = 0;  // Part of the predicted.
  };

  explicit Simulation(double worker_bytes_per_second) : bandwidth_(worker_bytes_per_second) {}

  // Names what follows.
  void enter(const std::string& stage);
  void note_read(size_t bytes) { bytes_ += bytes; }
  // `starts` has each worker's run of tasks, and `first_workers` each node's run of workers.
  void run(std::span<const int> starts, std::span<const int> first_workers,
           const std::function<void(int task, int worker)>& call);
  // Gives the seconds by stage since the last call.
  std::map<std::string, Seconds> take();

 private:
  using Clock = std::chrono::steady_clock;

  double lap();
  void add_serial();
  double busiest_worker(std::span<const int> starts, std::span<const int> first_workers) const;

  const double bandwidth_;
  Clock::time_point last_ = Clock::now();
  size_t bytes_ = 0;
  std::string stage_;
  std::vector<double> task_seconds_;
  std::map<std::string, Seconds> stages_;
};

}  // namespace kt
