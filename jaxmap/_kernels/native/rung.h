// A rung is one solver in one arithmetic. It finishes the datasets whose error it can bound, and
// leaves the rest to the next rung. It is a class template over the input's type and the
// arithmetic's, with three members:
//
//   static bool suits(Known shape);   whether a CPU should try it on this job
//   Rung(Known shape, Arena& arena);  takes its scratch memory, of which a measuring arena has none
//   bool run(const Job& job, Index first, Index last, bool fresh);
//
// `run` works on datasets `first` up to `last`: on all if they are `fresh`, else on the unfinished
// ones. It returns whether it leaves any to the next rung.
#pragma once
#include "response.h"

namespace JAXMAP_BUILD {

// A member that its siblings refer to. An object that holds its own address cannot be kept in
// registers, so on a GPU such a member lies apart, in a variable of `gpu.cu`.
#ifdef __CUDACC__
constexpr int kApartBytes = 512;
template <class T>
using Apart = T&;
template <class T, class From>
INLINE T& apart(char* place, const From& from, Arena& arena) {
  static_assert(sizeof(T) <= kApartBytes);
  return *new (place) T(from, arena);
}
#else
template <class T>
using Apart = T;
template <class T, class From>
INLINE T apart(char*, const From& from, Arena& arena) {
  return T(from, arena);
}
#endif

// The rung of a solver that takes one dataset at a time. It prepares the solver's `design` once for
// the datasets that share it, has it `read` a panel of their responses, and then `solve` each.
template <class In, class Real, template <class, class> class Solver>
struct PanelRung : Shaped {
  Solver<In, Real> solver;

  INLINE PanelRung(Known shape, Arena& arena) : Shaped(shape), solver(shape, arena) {}

  static INLINE bool suits(Known shape) { return Solver<In, Real>::suits(shape); }

  INLINE bool run(const Job& job, Index first, Index last, bool fresh) {
    bool unfinished = false;
    Response<In, Real> panel[kLargestPanel];
    if (shape.likelihood) solver.design.X = nullptr;  // the same place holds new weights
    Cursor<In> cursor(job, first);
    while (cursor.index < last) {
      int size = 0;
      for (; cursor.index < last && size < shape.panel; cursor.advance(job)) {
        if (!fresh && *cursor.data.integer(kStatus) != kUnfinished) continue;
        if (!solver.design.holds(cursor.data)) {
          if (size) break;
          solver.design.adopt(cursor.data);
        }
        // A constant index keeps a lone response in registers.
        Response<In, Real>& one = panel[kLargestPanel > 1 ? size : 0];
        one.data = cursor.data, one.index = cursor.index, ++size;
      }
      if (size) solver.read(panel, kLargestPanel > 1 ? size : 1);
      for (int slot = 0; slot < size; ++slot) {
        const Response<In, Real>& one = panel[kLargestPanel > 1 ? slot : 0];
        const int steps = fresh ? 0 : *one.data.integer(kSteps);
        unfinished |= solver.solve(one, slot, steps, start_of(job, one, fresh)) == kUnfinished;
      }
    }
    return unfinished;
  }

  // One step of Newton's method: the places are those of the last, and so is the starting point.
  INLINE Status solve_again(const Dataset<In>& data) {
    Response<In, Real> one;
    one.data = data;
    solver.design.adopt(data), solver.read(&one, 1);
    return solver.solve(one, 0, 0, data[kCoef]);
  }

 private:
  INLINE const In* start_of(const Job& job, const Response<In, Real>& one, bool fresh) const {
    if (!fresh) return one.data[kCoef];
    if (shape.path_length > 1 && one.index % shape.path_length)
      return one.data[kCoef] - job.batch.strides[0][kCoef] / Index(sizeof(In));
    return one.data[kInit];
  }
};

}  // namespace JAXMAP_BUILD
