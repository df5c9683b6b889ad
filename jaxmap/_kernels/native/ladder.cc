// Finds a kernel's rungs in `kernels.def`, and gives them their memory.
#include "ladder.h"

#include <cstdlib>

// `CMakeLists.txt` makes these builds for a CPU's rows, and the twofold ones only of rows that list
// such a rung.
// clang-format off
#define SOLVER(solver, ...)                                                 \
  namespace baseline_##solver { extern const jaxmap::Build build; }         \
  namespace baseline_twofold_##solver { extern const jaxmap::Build build; } \
  namespace avx2_##solver { extern const jaxmap::Build build; }             \
  namespace avx2_twofold_##solver { extern const jaxmap::Build build; }     \
  namespace avx512_##solver { extern const jaxmap::Build build; }
// clang-format on
#include "kernels.def"
#undef SOLVER

namespace jaxmap {
namespace {

constexpr int kAlignment = 64;

#ifdef JAXMAP_HAS_AVX
constexpr bool kHasAvx = true;
#else
constexpr bool kHasAvx = false;
#endif

enum class Name {
#define SOLVER(solver, ...) solver,
#include "kernels.def"
#undef SOLVER
};

struct Solver {
  Name kernel;
  int platforms;
  const Build* builds[3][2];  // for each instruction set: the plain rungs, and the twofold ones
};

// A discarded statement may name a build that does not exist.
#define BUILD_IF(condition, name) \
  []() -> const Build* {          \
    if constexpr (condition)      \
      return &name::build;        \
    else                          \
      return nullptr;             \
  }()
#define BUILDS_IF(condition, plain, twofold, arithmetics) \
  {BUILD_IF(condition, plain), BUILD_IF(condition && ((arithmetics) & kTwofold) != 0, twofold)}

const Solver kSolvers[] = {
#define SOLVER(solver, kernel, header, for_float32, for_float64, platforms)                 \
  {Name::kernel,                                                                            \
   platforms,                                                                               \
   {BUILDS_IF(((platforms) & kCpu) != 0, baseline_##solver, baseline_twofold_##solver,      \
              for_float32 | for_float64),                                                   \
    BUILDS_IF(kHasAvx && ((platforms) & kCpu) != 0, avx2_##solver, avx2_twofold_##solver,   \
              for_float32 | for_float64),                                                   \
    BUILDS_IF(kHasAvx && ((platforms) & kCpu) != 0, avx512_##solver, avx2_twofold_##solver, \
              for_float32 | for_float64)}},
#include "kernels.def"
#undef SOLVER
};

const Entry* entry_of(const Solver& solver, const Shape& shape, Index set, int arithmetic) {
  const Build* const build = solver.builds[set][1 << arithmetic == kTwofold];
  return build ? build->rungs[shape.doubles][arithmetic] : nullptr;
}

Index measure(const Entry& entry, const Shape& shape, int lanes) {
  void* const place = std::aligned_alloc(kAlignment, entry.own_bytes);
  if (!place) return -1;
  const Index bytes = entry.make(place, shape, nullptr, lanes);
  return entry.destroy(place), std::free(place), bytes;
}

// The rung followed by its scratch memory, or null if memory ran out.
char* make(const Entry& entry, const Shape& shape) {
  const Index bytes = measure(entry, shape, entry.lanes);
  if (bytes < 0) return nullptr;
  char* const memory = static_cast<char*>(std::aligned_alloc(kAlignment, entry.own_bytes + bytes));
  if (memory) entry.make(memory, shape, memory + entry.own_bytes, entry.lanes);
  return memory;
}

}  // namespace

InstructionSet best_instruction_set() {
#ifdef JAXMAP_HAS_AVX
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kBaseline;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                    __builtin_cpu_supports("avx512dq");
  return wide ? kAvx512 : kAvx2;
#else
  return kBaseline;
#endif
}

Index scratch_bytes(const Shape& shape, int solver, int arithmetic, int lanes) {
  return measure(*entry_of(kSolvers[solver], shape, kBaseline, arithmetic), shape, lanes);
}

Ladder::Ladder(const Shape& shape) : shape_(shape) {
  // The job may have been planned on a better processor than this.
  const Index best = best_instruction_set();
  const Index set = shape.instruction_set < best ? shape.instruction_set : best;
  for (const Solver& solver : kSolvers) {
    if (solver.kernel != Name(shape.kernel) || !(solver.platforms & kCpu)) continue;
    for (int arithmetic = 0; arithmetic < kArithmetics; ++arithmetic) {
      const Entry* const entry = entry_of(solver, shape, set, arithmetic);
      if (entry && entry->suits(shape) && Index(rungs_.size()) < shape.most_rungs)
        rungs_.push_back({entry, nullptr});
    }
  }
}

Ladder::~Ladder() {
  for (const auto& [entry, memory] : rungs_)
    if (memory) entry->destroy(memory), std::free(memory);
}

bool Ladder::run(const Job& job, Index first, Index last) {
  bool fresh = !shape_.resumes;
  for (auto& [entry, memory] : rungs_) {
    if (!memory && !(memory = make(*entry, shape_))) return false;
    if (!entry->run(memory, job, first, last, fresh)) break;
    fresh = false;
  }
  return true;
}

}  // namespace jaxmap
