#include "ops/row_cache.h"

namespace kt {

RowCache::RowCache(std::shared_ptr<Machine> machine, int pages, int table, const RowShape& shape)
    : Cache(machine, pages),
      table(table),
      shape(shape),
      first(shape.encoding, shape.first),
      second(shape.encoding, shape.second),
      row_bytes(shape.row_bytes()),
      page_rows_(shape.stride > 0 ? shape.page_rows() : 0) {
  require(first.dim > 0 && shape.heads > 0 && shape.stride > 0, "not a possible cache");
  allocate(kInterleaved);  // Workers of every node read each row.
}

std::vector<std::span<uint8_t>> RowCache::parts(int page) const {
  return {{data() + page * shape.page_bytes(), shape.page_bytes()}};
}

void RowCache::store(const Kernels& kernels, const Span& span, int position, const float* x,
                     const float* y, float* work) const {
  if ((position + 1) % shape.stride) return;
  for (int head = 0; head < shape.heads; ++head) {
    uint8_t* row = at(span, position, head);
    first.encode(kernels, x + head * first.dim, work, row);
    if (second.dim) second.encode(kernels, y + head * second.dim, work, row + first.bytes);
  }
}

void store_rows(Program& program, std::shared_ptr<RowCache> cache, TensorPtr x, TensorPtr y) {
  require(cache && !y == !cache->second.dim, "an operand is missing");
  program.expect(x, cache->shape.heads * cache->first.dim, Extent::kTokens);
  if (y) program.expect(y, cache->shape.heads * cache->second.dim, Extent::kTokens);
  Machine& machine = program.machine();
  machine.reserve_scratch(Machine::kOwn, kMaxHeadDim * sizeof(float));
  program.use_pages(cache, cache->table);
  program.add_rows(
      "store", Extent::kTokens, [=, &machine](const Batch& batch, int row, int worker) {
        cache->store(machine.kernels, batch.span_of(row), batch.positions[row], x->row(row),
                     y ? y->row(row) : nullptr, machine.scratch<float>(Machine::kOwn, worker));
      });
}

}  // namespace kt
