#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace kt {

// The kernel tables that this CPU and operating system can run, slowest first.
const std::vector<const Kernels*>& usable_kernels();

}  // namespace kt
