#include "runtime/simulation.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <utility>

namespace kt {
namespace {

constexpr double kBarrierSeconds = 3e-6;

double median(std::vector<double> values) {
  const auto middle = values.begin() + (values.size() - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

double Simulation::lap() {
  const Clock::time_point before = std::exchange(last_, Clock::now());
  return std::chrono::duration<double>(last_ - before).count();
}

void Simulation::enter(const std::string& stage) {
  const double seconds = lap();
  step_[stage_].serial += seconds;
  stage_ = stage;
  lap();
}

void Simulation::start_step() {
  step_.clear();
  lap();
}

void Simulation::end_step() {
  enter(stage_);
  steps_.push_back(std::move(step_));
  start_step();
}

void Simulation::run(std::span<const int> starts, std::span<const int> first_workers,
                     const std::function<void(int, int)>& call) {
  enter(stage_);
  first_workers_.assign(first_workers.begin(), first_workers.end());
  Job& job = step_[stage_].jobs.emplace_back(std::vector(starts.begin(), starts.end()),
                                             std::vector<double>(starts.back()));
  for (size_t node = 0; node + 1 < first_workers.size(); ++node) {
    bytes_ = 0;
    lap();
    for (int worker = first_workers[node]; worker < first_workers[node + 1]; ++worker) {
      for (int task = starts[worker]; task < starts[worker + 1]; ++task) {
        call(task, worker);
        job.task_seconds[task] = lap();
      }
    }
    job.bytes += bytes_;
    const int own = first_workers[node + 1] - first_workers[node];
    job.slowest_node = std::max(job.slowest_node, bytes_ / (own * bandwidth_));
  }
}

// One of the last step's jobs, with the median times of the steps that had the same tasks.
Simulation::Job Simulation::typical(const std::string& name, size_t index) const {
  Job job = steps_.back().at(name).jobs[index];
  std::vector<const Job*> alike;
  for (const Step& step : steps_) {
    const auto found = step.find(name);
    if (found == step.end() || index >= found->second.jobs.size()) continue;
    if (const Job& other = found->second.jobs[index]; other.starts == job.starts)
      alike.push_back(&other);
  }
  for (size_t task = 0; task < job.task_seconds.size(); ++task) {
    std::vector<double> seconds;
    for (const Job* other : alike) seconds.push_back(other->task_seconds[task]);
    job.task_seconds[task] = median(seconds);
  }
  return job;
}

std::map<std::string, Simulation::Seconds> Simulation::take() {
  std::map<std::string, Seconds> stages;
  if (steps_.empty()) return stages;
  for (const auto& [name, stage] : steps_.back()) {
    std::vector<double> serial;
    for (Step& step : steps_) serial.push_back(step[name].serial);
    Seconds& own = stages[name];
    own.predicted = own.serial = median(serial);
    for (size_t index = 0; index < stage.jobs.size(); ++index) {
      const Job job = typical(name, index);
      const int workers = first_workers_.back();
      const double all = std::accumulate(job.task_seconds.begin(), job.task_seconds.end(), 0.0);
      own.ideal += std::max(job.bytes / bandwidth_, all) / workers;
      own.predicted +=
          std::max(job.slowest_node, busiest_worker(job)) + (workers > 1) * kBarrierSeconds;
    }
  }
  steps_.clear();
  return stages;
}

// As in Pool::work, a worker empties its own run from the front, and then the runs that follow it
// on its node from their ends. Only the first worker goes on to other nodes.
double Simulation::busiest_worker(const Job& job) const {
  const std::vector<int>&starts = job.starts, &first_workers = first_workers_;
  const int workers = first_workers.back();
  std::vector<int> fronts(starts.begin(), starts.end() - 1), ends(starts.begin() + 1, starts.end());
  using Turn = std::pair<double, int>;  // When a worker is free.
  std::priority_queue<Turn, std::vector<Turn>, std::greater<>> turns;
  // One with no run of its own is not woken.
  for (int worker = 0; worker < workers; ++worker) {
    if (worker == 0 || fronts[worker] < ends[worker]) turns.emplace(0, worker);
  }
  double latest = 0;
  while (!turns.empty()) {
    const auto [now, worker] = turns.top();
    turns.pop();
    latest = now;
    const auto next_node = std::ranges::upper_bound(first_workers, worker);
    const int first = next_node[-1], count = (worker ? *next_node : workers) - first;
    for (int step = 0; step < count; ++step) {
      const int owner = first + (worker - first + step) % count;
      if (fronts[owner] == ends[owner]) continue;
      turns.emplace(now + job.task_seconds[step ? --ends[owner] : fronts[owner]++], worker);
      break;
    }
  }
  return latest;
}

}  // namespace kt
