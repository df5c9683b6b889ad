// What one build of `cpu.cc` offers: rungs, behind an interface that knows no instruction set.
#pragma once
#include "job.h"

namespace jaxmap {

// What one thread runs: it works on the datasets from `first` up to `last`, and returns false if
// memory ran out.
struct Worker {
  virtual bool run(const Job& job, Index first, Index last) = 0;
  virtual ~Worker() = default;
};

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
