// Filters apply as in transformers: temperature, top-k, top-p, min-p.
#include "ops/sampling.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace kt {
namespace {

struct Candidate {
  float weight;  // The likeliest token has 1.
  int token;
};

// Appends the tokens with low <= weight < high, passing quickly over blocks that have none.
void collect(const Kernels& kernels, std::span<const float> weights, float low, float high,
             std::vector<Candidate>& candidates) {
  const int n = int(weights.size());
  for (int block = 0; block < n; block += 64) {
    const int end = std::min(n, block + 64);
    if (kernels.maximum(&weights[block], end - block) < low) continue;
    for (int i = block; i < end; ++i) {
      if (weights[i] >= low && weights[i] < high) candidates.push_back({weights[i], i});
    }
  }
}

double mass(std::span<const Candidate> candidates) {
  double sum = 0;
  for (const Candidate& candidate : candidates) sum += candidate.weight;
  return sum;
}

// How many leading candidates it takes to pass `target`.
size_t count_past(std::span<const Candidate> candidates, double target) {
  size_t count = 0;
  for (double sum = 0; count < candidates.size() && sum <= target; ++count) {
    sum += candidates[count].weight;
  }
  return count;
}

}  // namespace

int sample(const Kernels& kernels, std::span<const float> logits, const Sampling& sampling,
           double uniform) {
  thread_local std::vector<float> weights;
  thread_local std::vector<Candidate> candidates;
  const int n = int(logits.size());
  weights.resize(n);
  candidates.clear();
  const bool greedy = sampling.temperature < 1e-6f;
  const float largest = kernels.maximum(logits.data(), n);
  const float sharpness = greedy ? 1 : std::max(1 / sampling.temperature, 1e-30f);
  const float total = kernels.exp_sum(logits.data(), largest, sharpness, n, weights.data());
  if (!std::isfinite(total) || !std::isfinite(largest)) return -1;
  if (greedy) {
    collect(kernels, logits, largest, INFINITY, candidates);
    return candidates.front().token;
  }

  // Sorting the vocabulary would cost more than a layer, so take it in bands from the top, and
  // stop once the filters and the draw are sure to fall within what has been taken.
  const bool by_count = sampling.top_k > 0 && sampling.top_k < n;
  const bool by_mass = sampling.top_p < 1;
  const bool unfiltered = !by_count && !by_mass && sampling.min_p == 0;
  const auto enough = [&](float low) {
    if (by_count) return int(candidates.size()) >= sampling.top_k;
    if (low <= sampling.min_p) return true;
    return (by_mass || unfiltered) &&
           mass(candidates) > (by_mass ? sampling.top_p : uniform) * total;
  };
  for (float high = INFINITY, low = 0x1p-4f; high > 0;
       high = low, low = low < 0x1p-40f ? 0 : low / 16) {
    const size_t sorted = candidates.size();
    collect(kernels, weights, std::max(low, 0x1p-126f), high, candidates);
    if (by_count || by_mass) {
      std::stable_sort(candidates.begin() + sorted, candidates.end(),
                       [](Candidate a, Candidate b) { return a.weight > b.weight; });
    }
    if (enough(low)) break;
  }
  if (unfiltered) return candidates[count_past(candidates, uniform * total) - 1].token;

  if (by_count && int(candidates.size()) > sampling.top_k) candidates.resize(sampling.top_k);
  if (by_mass) {
    candidates.resize(
        count_past(candidates, sampling.top_p * (by_count ? mass(candidates) : total)));
  }
  std::erase_if(candidates, [&](Candidate candidate) { return candidate.weight < sampling.min_p; });
  return candidates[count_past(candidates, uniform * mass(candidates)) - 1].token;
}

}  // namespace kt
