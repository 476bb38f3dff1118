#include "runtime/cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace kt {
namespace {

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> tables = {&kScalarKernels};
#if defined(__x86_64__)
  struct Leaf {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    Leaf(unsigned leaf, unsigned sub) { __get_cpuid_count(leaf, sub, &eax, &ebx, &ecx, &edx); }
  };
  const Leaf basic(1, 0), extended(7, 0), newer(7, 1);
  // __builtin_cpu_supports also asks whether the system saves the registers.
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !(basic.ecx & bit_F16C)) {
    return tables;
  }
  tables.push_back(&kAvx2Kernels);
  if (newer.eax >> 4 & 1) tables.push_back(&kAvxVnniKernels);
  if (!__builtin_cpu_supports("avx512vnni") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq")) {
    return tables;
  }
  tables.push_back(&kAvx512Kernels);
  // Linux kills a process that touches tile data without leave (arch/x86/xstate.rst).
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  const bool has_int8_tiles = (extended.edx >> 24 & 3) == 3;
  if (has_int8_tiles && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
    tables.push_back(&kAmxKernels);
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) tables.push_back(&kNeonKernels);
#endif
  return tables;
}

}  // namespace

const std::vector<const Kernels*>& usable_kernels() {
  static const auto tables = detect();
  return tables;
}

}  // namespace kt
