// What the two solvers for a Gaussian prior share: the residual, and the verdict on an answer.
#pragma once
#include "inverse.h"
#include "penalty.h"
#include "rung.h"

namespace JAXMAP_BUILD {

// The relative error in the coefficients that the accuracy promise allows.
template <class In>
constexpr double kPromisedError = sizeof(In) == 4 ? 1e-4 : 1e-11;
// What the last rung accepts: well inside the promise for the worst conditioning.
constexpr double kAcceptedError = 1e-3;
// An inverse whose relative error may be larger than this is no guide to its own norm.
constexpr double kLargestDrift = 0.05;
// Float64 has digits to spare under the promise, but its users expect to get them: it is refined
// whenever ‖A⁻¹‖ is above this many times that of the identity.
constexpr double kUnrefinedDouble = 10;

// Of an offset of this length that was found by a product with the inverse.
template <class Bound>
INLINE Bound solve_error(Bound drift, Bound norm, Bound length, Bound loc_length, Bound y_length) {
  return drift * (product_loss(norm) * length + loc_length + Bound(kNearZero) * y_length);
}

template <class In, class Real>
struct Gaussian : Shaped {
  using Rough = RoughPart<Real>;
  using One = Response<In, Real>;

  Apart<Design<In, Real>> design;
  Responses<In, Real> responses;
  Apart<Penalty<In, Real>> penalty;
  Row<Real> offset, gradient;  // the answer, and minus the objective's gradient there

  INLINE Gaussian(Known shape, Arena& arena)
      : Shaped(shape),
        design(apart<Design<In, Real>>(arena.design, shape, arena)),
        responses(design, arena),
        penalty(apart<Penalty<In, Real>>(arena.penalty, design, arena)),
        offset(arena.row<Real>(p)),
        gradient(arena.row<Real>(p)) {}

  // Finds `gradient` from the rows, which keeps more digits than the Gram matrix would. Returns
  // the residual's length.
  OUTLINE double gradient_from_rows(const One& one) {
    penalty.pull(gradient, offset);
    double squares = 0;
    responses.each_residual(one, offset, [&](Row<Real> residual) {
      combine(gradient, Into::kAdd, residual, design.rows, design.count, p);
      const double length = norm<Real>(design.count, residual);
      squares += length * length;
    });
    return square_root(squares);
  }

  // The error that `offset` may have, with each entry scaled by its column's length.
  INLINE double allowed_error(const One& one) const {
    const double share = kIsTwofold<Real> ? kAcceptedError : kPromisedError<In>;
    return share * responses.answer_size(one, offset);
  }

  INLINE double optimality(const One& one) const {
    Rough worst = 0;
    for (int j : parts<Real>(p))
      worst = maximum(worst, magnitude(rough(gradient(j))) * penalty.unit(j));
    return largest(worst) / (one.size() > 0 ? one.size() : 1);
  }

  // Writes what derivatives need: the swept directions, each entry times `scale(j)`.
  template <class Scale>
  INLINE void write_root(const One& one, const Inverse<Real>& inverse, int size, bool sound,
                         Scale scale) const {
    write(one.data[kGain], In(sound ? inverse.norm : Digits<Real>::kHuge));
    for (Index k = 0; k < size; ++k)
      for (int j : parts<Real>(size))
        store(one.data[kDirections] + k * size + j, rough(inverse.directions[k](j)) * scale(j),
              size - j);
  }

  INLINE Status verdict(const One& one, bool trusted, int steps, double optimality) const {
    trusted &= one.usable && penalty.usable && one.data.within_tol(shape, optimality);
    const Status status = trusted ? kConverged : kIsTwofold<Real> ? kIllConditioned : kUnfinished;
    one.data.report(status, steps, optimality);
    return status;
  }
};

}  // namespace JAXMAP_BUILD
