// What one build of `cpu.cc` offers: rungs, behind an interface that knows no instruction set.
#pragma once
#include "job.h"

namespace jaxmap {

struct Entry {
  bool (*suits)(const Shape& shape);
  Index own_bytes;
  // Makes the rung in `place`, and returns how much of `scratch` it takes on hardware with this
  // many lanes. With no `scratch` it cannot be run.
  Index (*make)(void* place, const Shape& shape, char* scratch, int lanes);
  bool (*run)(void* rung, const Job& job, Index first, Index last, bool fresh);
};

constexpr int kMostRungs = 6;

struct Build {
  int lanes;
  // For float inputs and for double ones, the quickest first. Nulls fill the rest.
  const Entry* rungs[2][kMostRungs];
};

}  // namespace jaxmap
