// Filters apply as in transformers: temperature, top-k, top-p, min-p.
//
// Sorting the vocabulary would cost more than a layer. So tokens are taken in bands of weight from
// the top, only until the filters and the draw are sure to fall within them, and the filters
// partition rather than sort.
#include "ops/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace kt {
namespace {

struct Candidate {
  float weight;  // The likeliest token has 1.
  int token;
};
using Candidates = std::span<Candidate>;

constexpr auto likelier = [](Candidate a, Candidate b) {
  return a.weight > b.weight || (a.weight == b.weight && a.token < b.token);
};

// Writes the tokens with low <= weight < high, passing quickly over blocks that have none. `out`
// needs room for one more than are found.
Candidates collect(const Kernels& kernels, std::span<const float> weights, float low, float high,
                   Candidate* out) {
  const int n = int(weights.size());
  size_t count = 0;
  for (int block = 0; block < n; block += 64) {
    const int end = std::min(n, block + 64);
    if (kernels.maximum(&weights[block], end - block) < low) continue;
    for (int i = block; i < end; ++i) {
      out[count] = {weights[i], i};
      count += (weights[i] >= low) & (weights[i] < high);
    }
  }
  return {out, count};
}

// Gives the largest logit and the sum of the weights. Chunks are fixed, so threads change neither.
std::pair<float, double> weigh(Machine& machine, std::span<const float> logits, float sharpness,
                               float* weights) {
  constexpr int kChunk = 2048;
  const std::lock_guard lock(machine.busy);
  const int n = int(logits.size());
  std::vector<float> results(divide_up(n, kChunk));
  const auto for_chunks = [&](auto body) {
    machine.pool.run(int(results.size()), [&](int i, int) {
      results[i] = body(i * kChunk, std::min(kChunk, n - i * kChunk));
    });
  };
  for_chunks([&](int at, int count) { return machine.kernels.maximum(&logits[at], count); });
  const float largest = std::ranges::max(results);
  for_chunks([&](int at, int count) {
    return machine.kernels.exp_sum(&logits[at], largest, sharpness, count, weights + at);
  });
  return {largest, std::accumulate(results.begin(), results.end(), 0.0)};
}

double mass(Candidates candidates) {
  double sum = 0;
  for (const Candidate& candidate : candidates) sum += candidate.weight;
  return sum;
}

// Moves to the front the fewest candidates whose mass passes `target`, and counts them.
size_t gather_nucleus(Candidates candidates, double target) {
  size_t kept = 0;
  for (Candidates open = candidates; open.size() > 1;) {
    const size_t half = open.size() / 2;
    std::nth_element(open.begin(), open.begin() + half, open.end(), likelier);
    const double upper = mass(open.first(half));
    if (upper > target) {
      open = open.first(half);
    } else {
      open = open.subspan(half), kept += half, target -= upper;
    }
  }
  return std::min(kept + 1, candidates.size());
}

int draw(Candidates candidates, double target) {
  for (const Candidate& candidate : candidates) {
    if ((target -= candidate.weight) < 0) return candidate.token;
  }
  return candidates.back().token;
}

}  // namespace

int sample(Machine& machine, std::span<const float> logits, const Sampling& sampling,
           double uniform) {
  const Kernels& kernels = machine.kernels;
  thread_local std::vector<float> weights;
  thread_local std::vector<Candidate> storage;
  const int n = int(logits.size());
  weights.resize(n), storage.resize(n + 1);
  const bool greedy = sampling.temperature < 1e-6f;
  const float sharpness = greedy ? 1 : std::max(1 / sampling.temperature, 1e-30f);
  const auto [largest, total] = weigh(machine, logits, sharpness, weights.data());
  if (!std::isfinite(total) || !std::isfinite(largest)) return -1;
  if (greedy) return collect(kernels, logits, largest, INFINITY, storage.data()).front().token;

  const bool by_count = sampling.top_k > 0 && sampling.top_k < n, by_mass = sampling.top_p < 1;
  const bool unfiltered = !by_count && !by_mass && sampling.min_p == 0;
  const double enough_mass = total * (by_mass ? sampling.top_p : unfiltered ? uniform : INFINITY);
  Candidates taken, band;
  double taken_mass = 0;
  for (float high = INFINITY, low = 0x1p-4f; high > 0;
       high = low, low = low < 0x1p-40f ? 0 : low / 16) {
    band = collect(kernels, weights, std::max(low, 0x1p-126f), high, storage.data() + taken.size());
    taken = {storage.data(), taken.size() + band.size()};
    taken_mass += mass(band);
    if (by_count ? int(taken.size()) >= sampling.top_k
                 : taken_mass > enough_mass || low <= sampling.min_p)
      break;
  }
  if (unfiltered) return draw(taken, uniform * total);

  if (by_count) {
    const size_t count = std::min<size_t>(sampling.top_k, taken.size());
    std::nth_element(taken.begin(), taken.begin() + count - 1, taken.end(), likelier);
    taken = taken.first(count);
    if (by_mass) taken = taken.first(gather_nucleus(taken, sampling.top_p * mass(taken)));
  } else if (by_mass) {  // The earlier bands are wholly inside.
    const size_t inside = gather_nucleus(band, enough_mass - (taken_mass - mass(band)));
    taken = taken.first(taken.size() - band.size() + inside);
  }
  const auto end = std::remove_if(taken.begin(), taken.end(), [&](Candidate candidate) {
    return candidate.weight < sampling.min_p;
  });
  taken = taken.first(end - taken.begin());
  return draw(taken, uniform * mass(taken));
}

}  // namespace kt
