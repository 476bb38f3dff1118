// From router scores to experts and their weights. Scores that are not finite still choose valid
// experts, and show in the weights.
#include "ops/ops.h"

namespace kt {

void top_k(Program& program, TensorPtr scores, TensorPtr chosen) {
  for (const auto& tensor : {scores, chosen}) program.expect(tensor, tensor->width, scores->extent);
  require(chosen->width <= scores->width, "more experts are chosen than there are");
  program.add_rows("top-k", scores->extent, [=](const Batch&, int row, int) {
    const float* score = scores->row(row);
    float* best = chosen->row(row);
    const int k = chosen->width;
    // Counting ranks has no branch to mispredict, and vectorizes; only those above a floor count.
    float floor = score[0];
    for (int part = 0; part < k; ++part) {
      float largest = score[part];
      for (int e = part + k; e < scores->width; e += k) largest = std::max(largest, score[e]);
      floor = part ? std::min(floor, largest) : largest;
      best[part] = float(part);
    }
    for (int e = 0; e < scores->width; ++e) {
      if (!(score[e] >= floor)) continue;
      int rank = 0;
      for (int other = 0; other < e; ++other) rank += score[other] >= score[e];
      for (int other = e + 1; other < scores->width; ++other) rank += score[other] > score[e];
      if (rank < k) best[rank] = float(e);
    }
  });
}

void softmax_chosen(Program& program, TensorPtr scores, TensorPtr chosen, TensorPtr weights) {
  program.expect(scores, scores->width, scores->extent);
  for (const auto& tensor : {chosen, weights})
    program.expect(tensor, chosen->width, scores->extent);
  const Kernels& kernels = program.machine().kernels;
  program.add_rows("softmax", scores->extent, [=, &kernels](const Batch&, int row, int) {
    const int k = chosen->width;
    float* weight = weights->row(row);
    for (int i = 0; i < k; ++i) {
      const float expert = chosen->row(row)[i];
      weight[i] = scores->row(row)[expert >= 0 && expert < scores->width ? int(expert) : 0];
    }
    const float sum = kernels.exp_sum(weight, kernels.maximum(weight, k), 1, k, weight);
    for (int i = 0; i < k; ++i) weight[i] /= sum;
  });
}

}  // namespace kt
