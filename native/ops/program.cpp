#include "ops/program.h"

#include <chrono>
#include <stdexcept>

namespace kt {
namespace {

constexpr int kTaskColumns = 512, kStreamTaskColumns = 128;
constexpr int kBarrierColumns = 8192;  // One core passes so many in about the time of a barrier.

}  // namespace

Batch::Batch(std::vector<int32_t> all_tokens, std::vector<Span> all_spans)
    : tokens(std::move(all_tokens)), spans(std::move(all_spans)) {
  for (const Span& span : spans) {
    require(span.start >= 0 && span.count > 0 && span.outputs >= 0 && span.outputs <= span.count &&
                positions.size() + span.count <= tokens.size(),
            "a span lies outside the batch");
    require(span.slot >= 0, "a slot is negative");
    last_slot = std::max(last_slot, span.slot);
    require(span.draft_slots.empty() || int(span.draft_slots.size()) == span.count - 1,
            "each draft needs a slot");
    for (int32_t slot : span.draft_slots) {
      require(slot >= 0 && slot != span.slot, "a draft's slot is not its own");
      last_slot = std::max(last_slot, slot);
    }
    first_rows.push_back(int32_t(positions.size()));
    require(span.tables.size() == spans[0].tables.size(), "the spans differ in their tables");
    last_pages.resize(span.tables.size());
    for (size_t table = 0; table < span.tables.size(); ++table) {
      require(size_t(span.start) + span.count <= span.tables[table].size() * kPageTokens,
              "a span has too few pages");
      const auto [lowest, highest] = std::ranges::minmax(span.tables[table]);
      require(lowest >= 0, "a page is negative");
      last_pages[table] = std::max(last_pages[table], highest);
    }
    for (int i = 0; i < span.count; ++i) {
      if (i >= span.count - span.outputs) output_rows.push_back(int32_t(positions.size()));
      positions.push_back(span.start + i);
    }
  }
  require(positions.size() == tokens.size(), "the spans do not cover the batch");
  for (int32_t token : tokens) last_token = std::max(last_token, token);
}

// The extra cache line keeps rows of a power-of-two width out of each other's cache sets.
Tensor::Tensor(int capacity, int width, Extent extent)
    : capacity(capacity), width(width), stride(round_up(width, 32) + 16), extent(extent) {
  require(capacity > 0 && width > 0, "a tensor is empty");
  memory.reserve(capacity * stride * sizeof(float));
}

Program::Program(std::shared_ptr<Machine> machine, int capacity)
    : machine_(std::move(machine)), capacity_(capacity) {
  require(machine_ && capacity > 0, "a program needs a machine and room for a token");
}

void Program::add_rows(const std::string& name, Extent extent, RowStep step) {
  if (stages_.empty() || stages_.back().step || stages_.back().extent != extent) {
    stages_.push_back({name, nullptr, extent, {}});
  } else {
    stages_.back().name += " + " + name;
  }
  stages_.back().row_steps.push_back(std::move(step));
}

void Program::add_columns(const std::string& name, const Tensor& out, int unit, ColumnStep step) {
  add_rows(name, out.extent,
           [step, width = out.width](const Batch&, int row, int) { step(row, 0, width); });
  if (kTaskColumns % unit == 0) add_shared({std::move(step), out.width, unit}, out.width, 0);
}

void Program::add_streams(const std::string& name, Extent extent, int width, int streams,
                          ColumnStep step) {
  add_rows(name, extent, [=](const Batch&, int row, int) { step(row, 0, width); });
  // Every task reads all of the shares. They are narrower than this, so no step beside it has them.
  if (width >= kTaskColumns) add_shared({std::move(step), width, 1}, width * streams, width);
}

// Notes that the last row step also goes by columns.
void Program::add_shared(Columns::Step step, int columns, int stream_width) {
  std::vector<Columns>& shared = stages_.back().shared;
  const size_t index = stages_.back().row_steps.size() - 1;
  const auto joins = [&](const Columns& last) {
    const int width = stream_width ? stream_width : last.stream_width;
    const auto fits = [=](const Columns::Step& each) {
      return !width || (each.width % width == 0 && width % each.unit == 0);
    };
    return last.first + last.steps.size() == index && fits(step) &&
           std::ranges::all_of(last.steps, fits) &&
           (!last.stream_width || last.stream_width == width);
  };
  if (shared.empty() || !joins(shared.back())) shared.push_back({index});
  shared.back().steps.push_back(std::move(step));
  shared.back().columns += columns;
  if (stream_width) shared.back().stream_width = stream_width;
}

// A task takes the same columns of each stream, so it reads only what it wrote itself.
void Program::run_columns(const Columns& shared, int rows) const {
  const int period = shared.stream_width
                         ? shared.stream_width
                         : std::ranges::max_element(shared.steps, {}, &Columns::Step::width)->width;
  int columns = shared.stream_width ? kStreamTaskColumns : kTaskColumns;
  for (const Columns::Step& each : shared.steps) columns = std::max(columns, each.unit);
  machine_->pool.run(rows * divide_up(period, columns), [&](int task, int) {
    const int first = task / rows * columns, count = std::min(columns, period - first);
    for (const auto& [step, width, unit] : shared.steps) {
      for (int at = first; at < width; at += period)
        step(task % rows, at, std::min(count, width - at));
    }
  });
}

// Many workers share the columns of a few wide rows, where that pays.
void Program::run_rows(const Stage& stage, const Batch& batch) const {
  const int rows = row_count(batch, stage.extent);
  size_t done = 0;
  const auto run_until = [&](size_t end) {
    for_rows(machine_->pool, done < end ? rows : 0, [&](int row, int worker) {
      for (size_t i = done; i < end; ++i) stage.row_steps[i](batch, row, worker);
    });
  };
  for (const Columns& shared : stage.shared) {
    const int barriers = rows > 2 && shared.first > done ? 2 : 1;
    if (4 * rows > machine_->pool.workers() || shared.columns < barriers * kBarrierColumns)
      continue;
    run_until(shared.first);
    run_columns(shared, rows);
    done = shared.first + shared.steps.size();
  }
  run_until(stage.row_steps.size());
}

void Program::add(const std::string& name, Step step) {
  stages_.push_back({name, std::move(step), Extent::kTokens, {}});
}

void Program::expect(const TensorPtr& tensor, int width, Extent extent) const {
  require(
      tensor && tensor->width == width && tensor->extent == extent && tensor->capacity >= capacity_,
      "a tensor has the wrong shape");
}

void Program::use_pages(std::shared_ptr<Cache> cache, int table) {
  add_check([=](const Batch& batch) {
    if (batch.spans.empty()) return;
    require(size_t(table) < batch.last_pages.size(), "a page table is missing");
    require(batch.last_pages[table] < cache->blocks, "a page is beyond the KV cache");
    cache->place_through(batch.last_pages[table]);
  });
}

void Program::use_slots(std::shared_ptr<Cache> cache) {
  add_check([=](const Batch& batch) {
    require(batch.last_slot < cache->blocks, "a slot is beyond the states");
    cache->place_through(batch.last_slot);
  });
}

void Program::name_place(const std::string& place) {
  for (auto stage = stages_.rbegin(); stage != stages_.rend() && stage->place.empty(); ++stage)
    stage->place = place;
}

void Program::run(const Batch& batch) {
  using Clock = std::chrono::steady_clock;
  const std::lock_guard lock(machine_->busy);
  require(int(batch.tokens.size()) <= capacity_, "the batch is larger than the program");
  for (const Step& check : checks_) check(batch);
  Simulation* simulation = machine_->pool.simulation();
  for (Stage& stage : stages_) {
    if (simulation) simulation->enter(stage.name);
    const auto start = timing_ ? Clock::now() : Clock::time_point();
    if (stage.step) {
      try {
        stage.step(batch);
      } catch (const std::exception& error) {
        if (stage.place.empty()) throw;
        throw std::runtime_error("in " + stage.place + ", " + error.what());
      }
    } else {
      run_rows(stage, batch);
    }
    if (timing_) stage.seconds += std::chrono::duration<double>(Clock::now() - start).count();
  }
  if (simulation) simulation->enter("");
}

std::map<std::string, double> Program::take_profile(bool keep_timing) {
  const std::lock_guard lock(machine_->busy);
  std::map<std::string, double> seconds;
  for (Stage& stage : stages_) {
    seconds[stage.name] += stage.seconds;
    stage.seconds = 0;
  }
  timing_ = keep_timing;
  return seconds;
}

}  // namespace kt
