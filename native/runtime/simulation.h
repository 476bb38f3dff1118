// Predicts a pool of many workers from one core. Each job's real tasks run in turn, are timed, and
// are then dealt out as the pool would deal them.
//
// A job's ideal time is the larger of its bytes over the bandwidth and its tasks' time over the
// workers. Its predicted time is the larger of the busiest node's bytes over that node's bandwidth
// and the busiest worker's time, plus a barrier. Time between jobs is predicted whole.
//
// One pause of this core would count as a pause of every worker. So a step is run several times,
// and each task takes its median time.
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
  // Only what happens between these two is recorded.
  void start_step();
  void end_step();
  // Gives one step's seconds by stage, from the steps since the last call.
  std::map<std::string, Seconds> take();

 private:
  using Clock = std::chrono::steady_clock;

  struct Job {
    std::vector<int> starts;
    std::vector<double> task_seconds;
    double bytes = 0, slowest_node = 0;
  };
  struct Stage {
    std::vector<Job> jobs;
    double serial = 0;
  };
  using Step = std::map<std::string, Stage>;

  double lap();
  Job typical(const std::string& name, size_t index) const;
  double busiest_worker(const Job& job) const;

  const double bandwidth_;
  Clock::time_point last_ = Clock::now();
  size_t bytes_ = 0;
  std::vector<int> first_workers_;
  std::string stage_;
  Step step_;
  std::vector<Step> steps_;
};

}  // namespace kt
