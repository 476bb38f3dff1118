#include "runtime/simulation.h"

#include <algorithm>
#include <queue>
#include <utility>

namespace kt {
namespace {

constexpr double kBarrierSeconds = 3e-6;

}  // namespace

double Simulation::lap() {
  const Clock::time_point before = std::exchange(last_, Clock::now());
  return std::chrono::duration<double>(last_ - before).count();
}

void Simulation::add_serial() {
  const double seconds = lap();
  stages_[stage_].predicted += seconds, stages_[stage_].serial += seconds;
}

void Simulation::enter(const std::string& stage) {
  add_serial();
  stage_ = stage;
  lap();
}

std::map<std::string, Simulation::Seconds> Simulation::take() {
  add_serial();
  return std::exchange(stages_, {});
}

void Simulation::run(std::span<const int> starts, std::span<const int> first_workers,
                     const std::function<void(int, int)>& call) {
  add_serial();
  const int workers = first_workers.back();
  task_seconds_.resize(starts.back());
  double all_seconds = 0, all_bytes = 0, slowest_node = 0;
  for (size_t node = 0; node + 1 < first_workers.size(); ++node) {
    bytes_ = 0;
    lap();
    for (int worker = first_workers[node]; worker < first_workers[node + 1]; ++worker) {
      for (int task = starts[worker]; task < starts[worker + 1]; ++task) {
        call(task, worker);
        all_seconds += task_seconds_[task] = lap();
      }
    }
    all_bytes += bytes_;
    const int own = first_workers[node + 1] - first_workers[node];
    slowest_node = std::max(slowest_node, bytes_ / (own * bandwidth_));
  }
  Seconds& stage = stages_[stage_];
  stage.ideal += std::max(all_bytes / bandwidth_, all_seconds) / workers;
  stage.predicted += std::max(slowest_node, busiest_worker(starts, first_workers)) +
                     (workers > 1 ? kBarrierSeconds : 0);
  lap();
}

// As in Pool::work, a worker empties its own run from the front, and then the runs that follow it
// on its node from their ends. Only the first worker goes on to other nodes.
double Simulation::busiest_worker(std::span<const int> starts,
                                  std::span<const int> first_workers) const {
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
      turns.emplace(now + task_seconds_[step ? --ends[owner] : fronts[owner]++], worker);
      break;
    }
  }
  return latest;
}

}  // namespace kt
