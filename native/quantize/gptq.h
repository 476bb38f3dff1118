// What the searches for codes share.
#pragma once

// These loops are plain enough for the compiler to vectorize for each instruction set.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define KT_CLONES __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define KT_CLONES
#endif

namespace kt {

// With e = weight - rounded, a row's loss is the sum over inputs k of
//   importance[k] * (e[k] + sum over j < k of feedback[k][j] * e[j])^2,
// which is e H e^T for the Hessian that was factored so. Null pointers mean plain squared error.
struct ErrorModel {
  const float* feedback;    // [inputs][inputs]; only the part below the diagonal is read.
  const float* importance;  // [inputs]
};

}  // namespace kt
