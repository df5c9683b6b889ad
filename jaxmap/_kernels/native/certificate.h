// The bound on the error of an active-set method's answer. It is taken against the Gram matrix
// itself, so that no error of the tableau can pass. Bounds are in the arithmetic `Bound`.
#pragma once
#include "active_set.h"
#include "gaussian.h"

namespace JAXMAP_BUILD {

// How far the objective may lie above its minimum, relative to the objective at `loc`.
template <class In>
constexpr double kPromisedGap = sizeof(In) == 4 ? 1e-6 : 1e-12;
// A violation under this many roundings of ‖y‖ does not bring a column in.
constexpr double kSlackRoundings = 4;

// For a target of this length, in units of the data's size. If `loc` fits well, that is a small
// difference of large numbers.
template <class In, class Real, class Bound>
INLINE Bound allowed_gap(Bound length, Bound rounding) {
  length = greater<Bound>(length - 2 * rounding, 0);
  return Bound(kPromisedGap<In> / (kIsTwofold<Real> ? 4 : 16)) * length * length;
}

template <class Real, class Method>
INLINE Plain<Real> worst_violation(const Method& method) {
  RoughPart<Real> worst = 0;
  for (int j : parts<Real>(method.p)) worst = maximum(worst, method.violation(j));
  return largest(worst);
}

template <class In, class Real, class Bound, class Method, class Prior>
struct Certificate {
  using Rough = RoughPart<Real>;
  using Number = Plain<Real>;
  static constexpr bool kLast = kIsTwofold<Real>, kSingle = sizeof(Real) == 4;
  static constexpr Bound kHuge = Digits<Bound>::kHuge;
  // The coefficients' errors, scaled by their columns' lengths, are held to this share of them all:
  // the first even if all roundings fall the same way, and the second if they are independent.
  static constexpr Bound kWorstError = 3e-3;
  static constexpr Bound kAllowedError = kLast ? kWorstError : kPromisedError<float>;
  // Columns tie if their gradients agree to this share of the penalty, and either may be active.
  static constexpr double kTie = 1e-10;
  // A column this much closer to the others' span than the inputs' rounding counts as in it: no
  // coefficients that can be written down would make use of the difference.
  static constexpr double kResolution = Digits<In>::kRoundoff / 1024;

  Method& method;
  const Prior& penalty;
  Bound rounding, variance;  // of the Gram matrix's entries
  Bound size, answer_size;

  // Bounds how far the objective is above its minimum, in units of size². It is huge unless the
  // coefficients are within the promise too.
  //
  // The tableau lends only its diagonal: minus that of the inverse in the active columns, and the
  // curvature that is left in the others. A gradient g along a curvature c can gain g² / 2c.
  INLINE Bound gap() const {
    const Number shrink = 1 / size;
    Rough traces = 0, failings = 0, squares = 0, counts = 0;
    bool failed = false;
    for (int j : parts<Real>(method.p)) {
      const Rough diagonal = rough(method.diagonal(j)), point = rough(method.point(j)) * shrink;
      const Rough failing = where(diagonal < 0, method.violation(j) * shrink, 0);
      traces = traces + maximum(-diagonal, 0), counts = counts + where(diagonal < 0, Rough(1), 0);
      failings = multiply_add(failing, failing, failings);
      squares = multiply_add(point, point, squares);
      failed |= method.strays(j);
    }
    const Bound trace = sum(traces), length = square_root(Bound(sum(squares)));
    const Bound drift = method.constraint_error() / size, failing = sum(failings);
    const Bound noise = rounding * (1 + length) / 2 + drift;
    const Bound error = square_root(failing) + noise;  // of the active gradients
    // With X and y both zero, constraints alone place the answer, and nothing else has a size.
    const Bound reference = greater(answer_size / size, Bound(0x1p-53) * length);
    failed |=
        !(rounding * trace < Bound(kLargestDrift) && trace * error <= kWorstError * reference);
    if (!some_team(!failed)) return kHuge;

    // An inactive column is doubtful if those errors could hide a violation.
    const Number hidden = noise + square_root(trace) * error;
    const Number pivot_error = rounding * (Bound(kSmallestPivot) + trace);
    Rough gains = 0, moves = 0, doubtful = 0;
    for (int j : parts<Real>(method.p)) {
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
    const Bound allowed = kAllowedError * reference, following = square_root(1 + trace);
    const Bound spare = allowed - sum(moves) * following, gained = sum(gains);
    failed |= sum(doubtful) > 1 || !(spare >= 0);

    // Each active gradient is off by the roundings of b and of A x, and by what the solve left.
    const Bound deviation =
        square_root(variance * (1 + length * length) + failing / greater<Bound>(sum(counts), 1));
    const auto is_within = [&](Bound eigenvalue) {
      const Bound growth = square_root(trace * eigenvalue) + Bound(kTailDeviations) * eigenvalue;
      return growth * (deviation + drift) <= spare;
    };
    if (some_team(!failed && !is_within(trace)))
      failed |= !is_within(method.largest_gain()) && !is_within(trace);
    if constexpr (!kSingle)
      failed = failed || hides_a_choice(shrink, hidden, pivot_error, allowed / following);
    return failed ? kHuge : trace * error * error / 2 + gained;
  }

 private:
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
  OUTLINE bool hides_a_choice(Number shrink, Number hidden, Number pivot_error,
                              double furthest) const {
    const Number least_ridge = square_root(double(Digits<Real>::kRoundoff));
    auto doubt = [&](int j) { return doubt_at(j, shrink, hidden); };
    Rough doubts = 0;
    bool faint = false;
    for (int j : parts<Real>(method.p)) {
      doubts = doubts + doubt(j);
      faint |= any(((penalty.ridge(j) != 0) & (scaled_ridge(j) < least_ridge)) |
                   ((penalty.slope(j) != 0) & (method.l1(j) * shrink < hidden / kWorstError)));
    }
    return faint && sum(doubts) > 0 &&
           !(sum(doubts) <= furthest * (method.least_pivot(doubt) - pivot_error));
  }
};

}  // namespace JAXMAP_BUILD
