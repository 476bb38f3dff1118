// What the machine can do at best, with the same threads as the model.
#pragma once

#include <span>

#include "ops/program.h"

namespace kt {

// Bytes a second for one pass over the regions, each thread reading `streams` streams at once.
double read_rate(Machine& machine, const std::vector<std::span<const uint8_t>>& regions,
                 int streams, int prefetch_bytes);

// int8 operations a second, two to a multiply-add.
double int8_peak(Machine& machine);

}  // namespace kt
