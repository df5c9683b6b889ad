// What one build of `cpu.cc` offers: a solver's rungs, behind an interface that knows no
// instruction set.
#pragma once
#include "job.h"

namespace jaxmap {

// The words of `kernels.def`.
enum Arithmetic { kNone = 0, kFloat = 1, kDouble = 2, kTwofold = 4 };
enum Platform { kCpu = 1, kCuda = 2 };
constexpr int kArithmetics = 3;

// The functions of one rung, which `rung.h` describes.
struct Entry {
  int lanes;
  Index own_bytes;
  bool (*suits)(const Shape& shape);
  // Makes the rung in `place`, and returns how much of `scratch` it takes on hardware with this
  // many lanes. With no `scratch` it cannot be run.
  Index (*make)(void* place, const Shape& shape, char* scratch, int lanes);
  bool (*run)(void* rung, const Job& job, Index first, Index last, bool fresh);
  void (*destroy)(void* rung);
};

// For float32 and for float64 input, the rung in each arithmetic, or null.
struct Build {
  const Entry* rungs[2][kArithmetics];
};

}  // namespace jaxmap
