// The rungs of one solver for one instruction set. The last rung is built apart: it is rare and
// slow to compile, so it gets fewer builds and less optimisation.
#include "cpu.h"

#include <new>

#include "abreast.h"
#include "groups.h"
#include "rung.h"
#include "spectral.h"
#include "triangle.h"

namespace JAXMAP_BUILD {

template <class Own>
constexpr Entry entry = {
    [](const Shape& shape) { return Own::suits(shape); },
    (sizeof(Own) + 63) / 64 * 64,
    [](void* place, const Shape& shape, char* scratch, int lanes) {
      Arena arena{scratch, lanes};
      new (place) Own(shape, arena);
      return arena.used;
    },
    [](void* rung, const Job& job, Index first, Index last, bool fresh) {
      return static_cast<Own*>(rung)->run(job, first, last, fresh);
    },
};

template <class In, class Real, template <class, class> class Solver = JAXMAP_SOLVER>
constexpr const Entry* rung = &entry<Rung<In, Real, Solver>>;
template <class In, class Real>
constexpr const Entry* abreast = &entry<Abreast<In, Real>>;

extern const Build build = {
    kLanes<float>,
#if defined(JAXMAP_LAST) && \
    (defined(JAXMAP_Posterior) || defined(JAXMAP_Triangle) || defined(JAXMAP_Groups))
    {},
#elif defined(JAXMAP_Triangle)
    {{}, {rung<double, double>}},
#elif defined(JAXMAP_LAST)
    {{rung<float, Twofold<double>>}, {rung<double, Twofold<double>>}},
#elif defined(JAXMAP_Posterior) || defined(JAXMAP_Bounded) || defined(JAXMAP_Groups)
    // Floats would finish too few of these to repay their attempt and their compilation.
    {{rung<float, double>}, {rung<double, double>}},
#elif defined(JAXMAP_Primal)
    {{abreast<float, float>, abreast<float, double>, rung<float, float, Spectral>,
      rung<float, float>, rung<float, double>},
     {abreast<double, double>, rung<double, double, Spectral>, rung<double, double>}},
#else
    {{rung<float, float>, rung<float, double>}, {rung<double, double>}},
#endif
};

}  // namespace JAXMAP_BUILD
