// Laplace, elastic net and bounded priors: pose the problem for the active-set method, and certify
// its answer.
#pragma once
#include "bounded_set.h"
#include "certificate.h"

namespace JAXMAP_BUILD {

template <class In, class Real, class Method, bool kConfined>
struct Pivoting : Shaped {
  using Rough = RoughPart<Real>;
  using Number = Plain<Real>;
  using One = Response<In, Real>;
  static constexpr bool kLast = kIsTwofold<Real>, kSingle = sizeof(Real) == 4;
  static constexpr double kSlack = kLast ? 16 * kSlackRoundings : kSlackRoundings;
  // A fresh tableau is a step of refinement. In floats, the next rung is a better one.
  static constexpr int kMostAttempts = kSingle ? 1 : 3;

  Apart<Design<In, Real>> design;
  Responses<In, Real> responses;
  Apart<Penalty<In, Real>> penalty;
  Method method;
  Row<Real> offset, change, before_rounding;

  static INLINE bool suits(Known) { return true; }

  INLINE Pivoting(Known shape, Arena& arena)
      : Shaped(shape),
        design(apart<Design<In, Real>>(arena.design, shape, arena)),
        responses(design, arena),
        penalty(apart<Penalty<In, Real>>(arena.penalty, design, arena)),
        method(design, penalty, arena),
        offset(arena.row<Real>(p)),
        change(arena.row<Real>(p)),
        before_rounding(arena.row<Real>(p)) {}

  INLINE void read(One* panel, int size) { responses.read(panel, size, design.rows); }

  // `start` holds coefficients to start from, or is null.
  INLINE Status solve(const One& one, int slot, int steps, const In* start) {
    penalty.adopt(one.data);
    bool feasible = true;
    if constexpr (kConfined) feasible = method.is_feasible(one.data);
    if (!one.valid || !penalty.valid || !feasible) return one.data.refuse(shape), kInvalidInput;
    const Row<Real> correlations = responses.correlations[slot];
    // With fewer digits the point may have drifted far along a null direction. The last rung
    // starts afresh, unless steps are rationed.
    if (kLast && !has(shape, kStepLimit)) start = nullptr;
    bool usable = pose(one, start) && one.usable && penalty.usable;
    double forced = 0;  // how far from `loc` the search begins, if constraints may demand that
    if constexpr (kConfined) {
      method.confine(one.data, one.gain, correlations);
      forced = norm<Real>(p, method.point);
      usable &= kLast || (forced * forced < Digits<Real>::kRange &&
                          (one.size() > 0 || forced * forced > 1 / Digits<Real>::kRange));
    }
    const double extent = one.size() + forced, size = extent > 0 ? extent : 1;
    // Room for every column to leave, and for a full support to be exchanged many times over.
    const Index own_limit = steps + 100 + p + 20 * lesser(shape.history, shape.p);
    const Index user_limit = has(shape, kStepLimit) ? *one.data.integer(kStepLimit) : own_limit;
    method.steps = steps, method.slack = kSlack * Digits<Real>::kRoundoff * size;
    method.step_limit =
        lesser(user_limit, kLast && has(shape, kStepLimit) ? user_limit : own_limit);

    const double allowed =
        allowed_gap<In, Real>((square_root(one.target_squares) + forced) / size, design.rounding);
    Outcome outcome = Outcome::kSettled;
    double gap = Digits<double>::kHuge;
    bool outgrown = false;
    update_gradient(correlations);
    for (int attempts = 0; usable && attempts < kMostAttempts && !(gap <= allowed);) {
      const int earlier_steps = method.steps;
      outcome = method.minimise();
      update_gradient(correlations);
      outgrown = outcome == Outcome::kFull && method.steps - earlier_steps <= shape.history / 8;
      if (outcome == Outcome::kOutOfSteps || outgrown) break;
      if (outcome != Outcome::kSettled) continue;
      gap = extent > 0 ? certified_gap(one, size) : 0, ++attempts;
      // No objective is below zero, which vouches for a fit that is exact but for rounding.
      if constexpr (kLast)
        if (!(gap <= allowed) && is_exact(one, allowed * size)) gap = 0;
    }

    for (int j : parts<Real>(p)) offset.set(j, method.point(j) * penalty.unit(j));
    if constexpr (kConfined) usable &= !(responses.cancels(offset, size) && is_blurred());
    const bool finite = responses.answer(one, offset);
    if constexpr (kConfined)
      method.write_exactly(one.data);
    else if (sizeof(Real) > sizeof(In) || one.has_loc)
      gap += cost_of_rounding(correlations, size);
    const double optimality = worst_violation<Real>(method) / size;
    const bool sound = usable && finite && !method.singular;
    const bool stopped = outcome == Outcome::kOutOfSteps && (kLast || method.steps >= user_limit);
    const bool final = kLast || (stopped && has(shape, kStepLimit));
    // When nothing more can be done, a `tol` of the user's own takes the place of the promise.
    const bool good = gap <= allowed || (final && has(shape, kTol));
    Status status = !final || outgrown ? kUnfinished : stopped ? kMaxSteps : kIllConditioned;
    if (sound && good && one.data.within_tol(shape, optimality)) status = kConverged;
    one.data.report(status, method.steps, optimality);
    // More digits would not make room for the support: that is left to the next solver.
    return outgrown ? kMaxSteps : status;
  }

 private:
  // Returns whether the penalties are within range.
  INLINE bool pose(const One& one, const In* start) {
    bool ordinary = true;
    for (int j : parts<Real>(p)) {
      const Rough unit = penalty.unit(j), slope = penalty.slope(j);
      const Rough l1 = where(slope == 0, 0, slope * (penalty.noise * one.gain));
      if constexpr (!kLast) ordinary &= !any((slope != 0) & (l1 < 1 / Digits<Real>::kRange));
      const Rough scaled = l1 * unit, cap = Digits<Real>::kRange;
      method.l1.set(j, where(scaled < cap, scaled, cap));
      Rough point = 0;
      if (start && one.size() > 0) {
        point = load<Real>(start + j, p - j) - one.data.template parameter<Real>(shape, kLoc, j);
        point = point / design.gain_at(j) * one.gain / unit;
        // From further out than this, the way back would cancel every digit.
        const Number furthest = one.size() / (1024 * Digits<Real>::kRoundoff);
        point = where((magnitude(point) < furthest) & (point > (shape.positive ? 0 : -furthest)),
                      point, 0);
      }
      method.point.set(j, point);
    }
    return ordinary;
  }

  // b − A x, from the Gram matrix.
  INLINE void update_gradient(Row<Real> correlations) {
    const Row<Real> neg_gradient = method.neg_gradient;
    for (int j : parts<Real>(p)) {
      offset.set(j, method.point(j) * penalty.unit(j));
      neg_gradient.set(j, correlations(j) - offset(j) * penalty.ridge(j));
    }
    for (int first : parts<Real>(p))
      each_lane(rough(offset(first)) != 0, [&](int k) {
        const Row<Real> gram = design.gram_row(first + k);
        const Part<Real> factor = -offset[first + k];
        for (int j : parts<Real>(p))
          neg_gradient.set(j, multiply_add(factor, gram(j), neg_gradient(j)));
      });
    for (int j : parts<Real>(p)) neg_gradient.set(j, neg_gradient(j) * penalty.unit(j));
    method.constrain_gradient();
  }

  // From the rows, where nothing cancels but the residual itself. Any penalty, however small, might
  // choose a quite different fit that is as exact.
  OUTLINE bool is_exact(const One& one, double tolerance) {
    for (int j : parts<Real>(p))
      if (any((rough(offset(j)) != 0) & ((method.l1(j) != 0) | (penalty.ridge(j) != 0))))
        return false;
    Rough terms = 0;
    responses.each_residual(one, offset, [&](Row<Real> residual) {
      for (int i : parts<Real>(design.count)) terms = terms + rough(residual(i) * residual(i)) / 2;
    });
    return square_root(double(sum(terms))) <= tolerance;
  }

  OUTLINE bool is_blurred() const {
    return design.is_blurred([&](auto use) {
      for (int j = 0; j < p; ++j)
        if (rough(method.diagonal[j]) < 0)
          use(j, -rough(method.diagonal[j]) * penalty.unit[j] * penalty.unit[j]);
    });
  }

  INLINE double certified_gap(const One& one, double size) {
    const double variance = product_variance<Real>(shape.n);
    const Certificate<In, Real, double, Method, Penalty<In, Real>> certificate{
        method, penalty, design.rounding, variance, size, responses.answer_size(one, offset)};
    return certificate.gap();
  }

  // Moves the point to the coefficients as they were written, and returns what that may cost.
  INLINE double cost_of_rounding(Row<Real> correlations, double size) {
    for (int j : parts<Real>(p)) {
      const Rough unit = penalty.unit(j);
      const Part<Real> point = where(unit == 0, 0, offset(j) / where(unit == 0, 1, unit));
      change.set(j, point - method.point(j)), before_rounding.set(j, method.neg_gradient(j));
      method.point.set(j, point);
    }
    update_gradient(correlations);
    const Number shrink = 1 / size;
    Rough quadratic_term = 0;
    for (int j : parts<Real>(p))
      quadratic_term =
          quadratic_term +
          rough(change(j)) * shrink * (rough(before_rounding(j) - method.neg_gradient(j)) * shrink);
    return magnitude(sum(quadratic_term)) / 2;
  }
};

template <class In, class Real>
using Lasso = Pivoting<In, Real, ActiveSet<In, Real>, false>;
template <class In, class Real>
using Bounded = Pivoting<In, Real, BoundedSet<In, Real>, true>;

template <class In, class Real>
using LassoRung = PanelRung<In, Real, Lasso>;
template <class In, class Real>
using BoundedRung = PanelRung<In, Real, Bounded>;

}  // namespace JAXMAP_BUILD
