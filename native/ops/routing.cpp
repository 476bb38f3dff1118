// From router logits to experts and their weights. Logits that are not finite still choose valid
// experts, and show in the weights.
#include <cmath>

#include "ops/ops.h"

namespace kt {
namespace {

// Writes the numbers of the k highest of n scores, highest first.
void rank(const float* score, int n, int k, float* best) {
  // Counting ranks has no branch to mispredict, and vectorizes; only those above a floor count.
  float floor = score[0];
  for (int part = 0; part < k; ++part) {
    float largest = score[part];
    for (int e = part + k; e < n; e += k) largest = std::max(largest, score[e]);
    floor = part ? std::min(floor, largest) : largest;
    best[part] = float(part);
  }
  for (int e = 0; e < n; ++e) {
    if (!(score[e] >= floor)) continue;
    int above = 0;
    for (int other = 0; other < e; ++other) above += score[other] >= score[e];
    for (int other = e + 1; other < n; ++other) above += score[other] > score[e];
    if (above < k) best[above] = float(e);
  }
}

// Copies the scores of the `kept` groups whose two best have the highest sums; the rest are -inf.
void keep_groups(const float* score, int n, int groups, int kept, float* out) {
  const int size = n / groups;
  float *sums = out + n, *best = sums + groups;
  for (int g = 0; g < groups; ++g) {
    float first = -INFINITY, second = -INFINITY;
    for (int e = g * size; e < (g + 1) * size; ++e) {
      second = std::max(second, std::min(first, score[e]));
      first = std::max(first, score[e]);
    }
    sums[g] = first + second;
  }
  rank(sums, groups, kept, best);
  std::fill_n(out, n, -INFINITY);
  for (int i = 0; i < kept; ++i)
    std::copy_n(score + int(best[i]) * size, size, out + int(best[i]) * size);
}

}  // namespace

void top_k(Program& program, TensorPtr scores, int groups, int kept_groups, TensorPtr chosen) {
  for (const auto& tensor : {scores, chosen}) program.expect(tensor, tensor->width, scores->extent);
  const int n = scores->width;
  require(kept_groups > 0 && kept_groups <= groups && n % groups == 0 &&
              chosen->width <= n / groups * kept_groups,
          "more experts are chosen than there are");
  Machine& machine = program.machine();
  machine.reserve_scratch(Machine::kOwn, 3 * n * sizeof(float));
  program.add_rows("top-k", scores->extent, [=, &machine](const Batch&, int row, int worker) {
    float* kept = machine.scratch<float>(Machine::kOwn, worker);
    if (kept_groups < groups) keep_groups(scores->row(row), n, groups, kept_groups, kept);
    rank(kept_groups < groups ? kept : scores->row(row), n, chosen->width, chosen->row(row));
  });
}

void choose_by_token(Program& program, Floats table, TensorPtr chosen) {
  program.expect(chosen, chosen->width, chosen->extent);
  program.add_check([=](const Batch& batch) {
    require(size_t(batch.last_token) < table.size() / chosen->width, "a token has no experts");
  });
  program.add_rows("look up", chosen->extent, [=](const Batch& batch, int row, int) {
    const int token =
        batch.tokens[chosen->extent == Extent::kTokens ? row : batch.output_rows[row]];
    std::copy_n(&table[size_t(std::max(0, token)) * chosen->width], chosen->width,
                chosen->row(row));
  });
}

void weigh_chosen(Program& program, TensorPtr values, TensorPtr chosen, bool softmax,
                  bool normalize, float scale, Floats expert_scales, TensorPtr weights) {
  require(expert_scales.empty() || int(expert_scales.size()) == values->width,
          "a scale is missing");
  program.expect(values, values->width, values->extent);
  for (const auto& tensor : {chosen, weights})
    program.expect(tensor, chosen->width, values->extent);
  Machine& machine = program.machine();
  machine.reserve_scratch(Machine::kOwn, values->width * sizeof(float));
  program.add_rows("weigh", values->extent, [=, &machine](const Batch&, int row, int worker) {
    const Kernels& kernels = machine.kernels;
    const int k = chosen->width, n = values->width;
    float *weight = weights->row(row), sum = 0;
    const auto expert = [&, own = chosen->row(row)](int i) {
      return own[i] >= 0 && own[i] < n ? int(own[i]) : 0;
    };
    for (int i = 0; i < k; ++i) sum += weight[i] = values->row(row)[expert(i)];
    if (softmax) {
      const float largest =
          normalize ? kernels.maximum(weight, k) : kernels.maximum(values->row(row), n);
      sum = kernels.exp_sum(weight, largest, 1, k, weight);
      if (!normalize)
        sum = kernels.exp_sum(values->row(row), largest, 1, n,
                              machine.scratch<float>(Machine::kOwn, worker));
    } else {
      sum = normalize ? sum + 1e-20f : 1;
    }
    for (int i = 0; i < k; ++i) weight[i] = weight[i] / sum * scale;
    for (int i = 0; !expert_scales.empty() && i < k; ++i) weight[i] *= expert_scales[expert(i)];
  });
}

}  // namespace kt
