// Laplace, elastic net and bounded priors: pose the problem for the active-set method, and certify
// its answer against the Gram matrix itself, so that no error of the tableau can pass.
#pragma once
#include "bounded_set.h"
#include "gaussian.h"

namespace JAXMAP_BUILD {

// How far the objective may lie above its minimum, relative to the objective at `loc`.
template <class In>
constexpr double kPromisedGap = sizeof(In) == 4 ? 1e-6 : 1e-12;

template <class In, class Real, class Method, bool kConfined>
struct Pivoting : Shaped {
  using Rough = RoughPart<Real>;
  using Number = Plain<Real>;
  using One = Response<In, Real>;
  static constexpr bool kLast = kIsTwofold<Real>, kSingle = sizeof(Real) == 4;
  // A violation under this many roundings of ‖y‖ does not bring a column in.
  static constexpr double kSlackRoundings = kLast ? 64 : 4;
  // A fresh tableau is a step of refinement. In floats, the next rung is a better one.
  static constexpr int kMostAttempts = kSingle ? 1 : 3;
  // The coefficients' errors, scaled by their columns' lengths, are held to this share of them all:
  // the first even if all roundings fall the same way, and the second if they are independent.
  static constexpr double kWorstError = 3e-3;
  static constexpr double kAllowedError = kLast ? kWorstError : kPromisedError<float>;
  // Columns tie if their gradients agree to this share of the penalty, and either may be active.
  static constexpr double kTie = 1e-10;
  // A column this much closer to the others' span than the inputs' rounding counts as in it: no
  // coefficients that can be written down would make use of the difference.
  static constexpr double kResolution = Digits<In>::kRoundoff / 1024;

  Design<In, Real> design;
  Responses<In, Real> responses;
  Penalty<In, Real> penalty;
  Method method;
  Row<Real> offset, change, before_rounding;

  static INLINE bool suits(Known) { return true; }

  INLINE Pivoting(Known shape, Arena& arena)
      : Shaped(shape),
        design(shape, arena),
        responses(design, arena),
        penalty(design, arena),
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
    method.steps = steps, method.slack = kSlackRoundings * Digits<Real>::kRoundoff * size;
    method.step_limit =
        lesser(user_limit, kLast && has(shape, kStepLimit) ? user_limit : own_limit);

    // A share of the objective at `loc` is a small difference of large numbers if `loc` fits well.
    const double length =
        greater((square_root(one.target_squares) + forced) / size - 2 * design.rounding, 0.0);
    const double allowed = kPromisedGap<In> * length * length / (kLast ? 4 : 16);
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
    const bool finite = responses.answer(one, offset);
    if constexpr (kConfined)
      method.write_exactly(one.data);
    else if (sizeof(Real) > sizeof(In) || one.has_loc)
      gap += cost_of_rounding(correlations, size);
    const double optimality = worst_violation() / size;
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
      for (unsigned left = bits(rough(offset(first)) != 0); left; left &= left - 1) {
        const int k = first + lowest_bit(left);
        const Row<Real> gram = design.gram_row(k);
        const Part<Real> factor = -offset[k];
        for (int j : parts<Real>(p))
          neg_gradient.set(j, multiply_add(factor, gram(j), neg_gradient(j)));
      }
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

  INLINE double worst_violation() const {
    Rough worst = 0;
    for (int j : parts<Real>(p)) worst = maximum(worst, method.violation(j));
    return largest(worst);
  }

  // Bounds how far the objective is above its minimum, in units of size². It is huge unless the
  // coefficients are within the promise too.
  //
  // The tableau lends only its diagonal: minus that of the inverse in the active columns, and the
  // curvature that is left in the others. A gradient g along a curvature c can gain g² / 2c.
  INLINE double certified_gap(const One& one, double size) {
    const Number shrink = 1 / size;
    Rough traces = 0, failings = 0, squares = 0, counts = 0;
    bool stray = false;
    for (int j : parts<Real>(p)) {
      const Rough diagonal = rough(method.diagonal(j)), point = rough(method.point(j)) * shrink;
      const Rough failing = where(diagonal < 0, method.violation(j) * shrink, 0);
      traces = traces + maximum(-diagonal, 0), counts = counts + where(diagonal < 0, Rough(1), 0);
      failings = multiply_add(failing, failing, failings);
      squares = multiply_add(point, point, squares);
      stray |= method.strays(j);
    }
    const double trace = sum(traces), length = square_root(double(sum(squares)));
    const double drift = method.constraint_error() / size;
    const double noise = design.rounding * (1 + length) / 2 + drift;
    const double error = square_root(double(sum(failings))) + noise;  // of the active gradients
    // With X and y both zero, constraints alone place the answer, and nothing else has a size.
    const double reference = greater(responses.answer_size(one, offset) / size, 0x1p-53 * length);
    if (stray || !(design.rounding * trace < kLargestDrift) ||
        !(trace * error <= kWorstError * reference))
      return Digits<double>::kHuge;

    // An inactive column is doubtful if those errors could hide a violation.
    const Number hidden = noise + square_root(trace) * error;
    const Number pivot_error = design.rounding * (kSmallestPivot + trace);
    Rough gains = 0, moves = 0, doubtful = 0;
    for (int j : parts<Real>(p)) {
      const Rough diagonal = rough(method.diagonal(j)), room = method.room(j) * shrink;
      const Rough doubt = doubt_at(j, shrink, hidden);
      const auto open = doubt > 0;
      // An active one is, if its sign is in doubt.
      const auto faint = (room * room < -diagonal * Number(trace * error * error));
      if (!any(open | faint)) continue;
      // A ridge decides between columns however alike they are.
      const Rough ridge = scaled_ridge(j), unresolved = kResolution * kResolution;
      const auto level = penalty.ridge(j) == 0;
      const Rough least = where(level | (ridge > unresolved), unresolved, ridge);
      const Rough curvature = maximum(diagonal - pivot_error, least);
      const Rough l1 = method.l1(j) * shrink, reach = doubt / curvature;
      // With no curvature, a column can still gain no more than its share of all the penalties.
      const Rough share = doubt / l1, by_curvature = doubt * reach;
      gains = gains + where(open, where(share < by_curvature, share, by_curvature), 0) / 2;
      // If it entered, it would move this far, and the active ones would follow it. In a tie either
      // answer is right, and the last rung takes any doubt for one. But a ridge leaves no ties.
      const auto ties = (share < Number(kTie)) & level;
      moves = moves + where(open & !(kLast ? level : ties), reach, 0);
      // Floats vouch for the support too, with one doubtful column at most.
      if constexpr (kSingle) doubtful = doubtful + where(faint, Rough(2), where(open, Rough(1), 0));
    }
    const double allowed = kAllowedError * reference, following = square_root(1 + trace);
    const double spare = allowed - sum(moves) * following;
    if (sum(doubtful) > 1 || !(spare >= 0)) return Digits<double>::kHuge;

    // Each active gradient is off by the roundings of b and of A x, and by what the solve left.
    const double variance = product_variance<Real>(shape.n) * (1 + length * length) +
                            sum(failings) / greater<double>(sum(counts), 1);
    const auto is_within = [&](double eigenvalue) {
      const double growth = square_root(trace * eigenvalue) + kTailDeviations * eigenvalue;
      return growth * (square_root(variance) + drift) <= spare;
    };
    if (!is_within(trace) && !is_within(method.largest_gain())) return Digits<double>::kHuge;
    if constexpr (!kSingle)
      if (hides_a_choice(shrink, hidden, pivot_error, allowed / following))
        return Digits<double>::kHuge;
    return trace * error * error / 2 + sum(gains);
  }

  INLINE Rough scaled_ridge(int j) const {
    return penalty.ridge(j) * penalty.unit(j) * penalty.unit(j);
  }

  // By how much each inactive column's gradient may exceed its penalty, over `size`.
  INLINE Rough doubt_at(int j, Number shrink, Number hidden) const {
    const auto inactive = (rough(method.diagonal(j)) >= 0) & (penalty.unit(j) != 0);
    return where(inactive, maximum(method.excess_at(j) * shrink + hidden, 0), 0);
  }

  // A penalty too faint to show still chooses among doubtful columns, so the data must pin them
  // down, and together: an exact fit leaves many, and each alone may seem independent.
  OUTLINE bool hides_a_choice(Number shrink, Number hidden, Number pivot_error, double furthest) {
    const Number least_ridge = square_root(double(Digits<Real>::kRoundoff));
    auto doubt = [&](int j) { return doubt_at(j, shrink, hidden); };
    Rough doubts = 0;
    bool faint = false;
    for (int j : parts<Real>(p)) {
      doubts = doubts + doubt(j);
      faint |= any(((penalty.ridge(j) != 0) & (scaled_ridge(j) < least_ridge)) |
                   ((penalty.slope(j) != 0) & (method.l1(j) * shrink < hidden / kWorstError)));
    }
    return faint && sum(doubts) > 0 &&
           !(sum(doubts) <= furthest * (method.least_pivot(doubt) - pivot_error));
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
