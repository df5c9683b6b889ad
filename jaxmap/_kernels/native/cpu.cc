// The rungs of one row of `kernels.def` for one instruction set, which CMake gives as macros.
// Twofold rungs are built apart: they are rare and slow to compile, so they get fewer builds and
// less optimisation.
#include "cpu.h"

#include <new>

#include JAXMAP_HEADER

namespace JAXMAP_BUILD {

template <class Rung>
constexpr Entry entry = {
    kLanes<float>,
    (sizeof(Rung) + 63) / 64 * 64,
    [](const Shape& shape) { return Rung::suits(shape); },
    [](void* place, const Shape& shape, char* scratch, int lanes) {
      Arena arena{scratch, lanes};
      new (place) Rung(shape, arena);
      return arena.used;
    },
    [](void* rung, const Job& job, Index first, Index last, bool fresh) {
      return static_cast<Rung*>(rung)->run(job, first, last, fresh);
    },
    [](void* rung) { static_cast<Rung*>(rung)->~Rung(); },
};

template <class In, class Real, Arithmetic kArithmetic>
constexpr const Entry* entry_if_listed() {
  constexpr int kListed = sizeof(In) == 4 ? (JAXMAP_FOR_FLOAT32) : (JAXMAP_FOR_FLOAT64);
  if constexpr ((kListed & kArithmetic) != 0 && (kArithmetic == kTwofold) == JAXMAP_TWOFOLD)
    return &entry<JAXMAP_RUNG<In, Real>>;
  else
    return nullptr;
}

// Constant, so that no code for this instruction set runs while the library loads.
extern constexpr Build build = {{
    {entry_if_listed<float, float, kFloat>(), entry_if_listed<float, double, kDouble>(),
     entry_if_listed<float, Twofold<double>, kTwofold>()},
    {nullptr, entry_if_listed<double, double, kDouble>(),
     entry_if_listed<double, Twofold<double>, kTwofold>()},
}};

}  // namespace JAXMAP_BUILD
