// One thread's rungs on a CPU, from the builds of `cpu.cc` that suit the processor.
#pragma once
#include <algorithm>
#include <cstdlib>

#include "cpu.h"

// clang-format off
#define JAXMAP_DECLARE(set)                                       \
  namespace set##_Primal { extern const jaxmap::Build build; }    \
  namespace set##_Dual { extern const jaxmap::Build build; }      \
  namespace set##_Lasso { extern const jaxmap::Build build; }     \
  namespace set##_Posterior { extern const jaxmap::Build build; } \
  namespace set##_Triangle { extern const jaxmap::Build build; }  \
  namespace set##_Bounded { extern const jaxmap::Build build; }   \
  namespace set##_Groups { extern const jaxmap::Build build; }    \
  namespace set##_Windows { jaxmap::Worker* make_windows(const jaxmap::Shape&); } \
  namespace set##_Newton { jaxmap::Worker* make_newton(const jaxmap::Shape&, jaxmap::Worker&); }
#define JAXMAP_BUILDS(set)                                       \
  {&set##_Primal::build, &set##_Dual::build, &set##_Lasso::build, \
   &set##_Posterior::build, &set##_Triangle::build, \
   &set##_Bounded::build, &set##_Groups::build}
// clang-format on

JAXMAP_DECLARE(baseline)
JAXMAP_DECLARE(baseline_last)
JAXMAP_DECLARE(avx2)
JAXMAP_DECLARE(avx2_last)
JAXMAP_DECLARE(avx512)

namespace jaxmap {

enum InstructionSet { kBaseline, kAvx2, kAvx512 };

inline InstructionSet best_instruction_set() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kBaseline;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                    __builtin_cpu_supports("avx512dq");
  return wide ? kAvx512 : kAvx2;
#else
  return kBaseline;
#endif
}

class Ladder final : public Worker {
 public:
  // The job may have been planned on a better processor than this, or name a lesser one for a test.
  Ladder(const Shape& shape, Index instruction_set, Index most_rungs = kMostRungs) : shape_(shape) {
    static const Build* const builds[][2][kMethods] = {
        {JAXMAP_BUILDS(baseline), JAXMAP_BUILDS(baseline_last)},
#ifdef __x86_64__
        {JAXMAP_BUILDS(avx2), JAXMAP_BUILDS(avx2_last)},
        {JAXMAP_BUILDS(avx512), JAXMAP_BUILDS(avx2_last)},
#endif
    };
    for (const auto& by_method : builds[std::min<Index>(instruction_set, best_instruction_set())])
      for (const Entry* entry : by_method[shape.method]->rungs[shape.doubles])
        if (entry && entry->suits(shape) && count_ < most_rungs)
          rungs_[count_++] = {entry, by_method[shape.method]->lanes};
  }
  Ladder(const Ladder&) = delete;
  ~Ladder() override {
    for (const Rung& rung : rungs_) std::free(rung.memory);
  }

  // The scratch memory of one rung on hardware with this many lanes, or −1 if memory ran out.
  Index scratch_bytes(int rung, int lanes) const {
    const Entry& entry = *rungs_[rung].entry;
    void* const place = std::aligned_alloc(kAlignment, entry.own_bytes);
    const Index bytes = place ? entry.make(place, shape_, nullptr, lanes) : -1;
    return std::free(place), bytes;
  }

  bool run(const Job& job, Index first, Index last) override {
    for (int k = 0; k < count_; ++k) {
      if (!rungs_[k].memory && !make(k)) return false;
      if (!rungs_[k].entry->run(rungs_[k].memory, job, first, last, !k && !shape_.resumes)) break;
    }
    return true;
  }

 private:
  static constexpr int kAlignment = 64;
  struct Rung {
    const Entry* entry = nullptr;
    int lanes = 0;
    char* memory = nullptr;  // taken when a dataset first reaches the rung
  };

  bool make(int k) {
    auto& [entry, lanes, memory] = rungs_[k];
    const Index bytes = scratch_bytes(k, lanes);
    if (bytes >= 0)
      memory = static_cast<char*>(std::aligned_alloc(kAlignment, entry->own_bytes + bytes));
    if (memory) entry->make(memory, shape_, memory + entry->own_bytes, lanes);
    return memory;
  }

  const Shape& shape_;
  Rung rungs_[kMostRungs];
  int count_ = 0;
};

// The shape of the fits that a job comes down to.
inline Shape weighted_shape(Shape shape) {
  if (shape.likelihood) shape.given |= Index(1) << kWeights, shape.resumes = 1;
  return shape;
}

// For a job with a likelihood or a window. Null if memory ran out.
inline Worker* make_worker(const Shape& shape, Index instruction_set, Worker& weighted) {
  static const struct {
    Worker* (*newton)(const Shape&, Worker&);
    Worker* (*windows)(const Shape&);
  } builds[] = {
      {baseline_Newton::make_newton, baseline_Windows::make_windows},
#ifdef __x86_64__
      {avx2_Newton::make_newton, avx2_Windows::make_windows},
      {avx512_Newton::make_newton, avx512_Windows::make_windows},
#endif
  };
  const auto& build = builds[std::min<Index>(instruction_set, best_instruction_set())];
  return shape.window ? build.windows(shape) : build.newton(shape, weighted);
}

}  // namespace jaxmap
