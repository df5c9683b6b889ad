// The group lasso. Proximal steps, a group at a time, find the groups that are not zero, and
// Newton's method on those finishes the job. The inverse of its Hessian bounds the error.
#pragma once
#include "gaussian.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
struct Groups : Shaped {
  using One = Response<In, Real>;
  using Each = Lanes<Real>;
  static constexpr int kMostActive = 1024, kMostRounds = 60, kMostSweeps = 30, kMostHalvings = 8;
  // Sweeps give way to Newton's method once they move the point by under this share of the data.
  static constexpr double kSettledSweep = 3e-3;
  // The Hessian holds over a step of up to this share of each group's length.
  static constexpr double kShortStep = 0.05;
  static constexpr double kAllowed = sizeof(In) == 4 ? 5e-5 : 1e-11, kWorstError = 1e-7;

  Apart<Design<In, Real>> design;
  Responses<In, Real> responses;
  Apart<Penalty<In, Real>> penalty;

  static INLINE bool suits(Known) { return true; }

  INLINE Groups(Known shape, Arena& arena)
      : Shaped(shape),
        design(apart<Design<In, Real>>(arena.design, shape, arena)),
        responses(design, arena),
        penalty(apart<Penalty<In, Real>>(arena.penalty, design, arena)),
        inverse(arena, lesser(p, kMostActive)),
        order(arena.take<int>(p)),
        starts(arena.take<int>(p + 2)),
        members(arena.take<int>(p)),
        point(arena.row<Real>(p)),
        neg_gradient(arena.row<Real>(p)),
        before(arena.row<Real>(p)),
        lipschitz(arena.row<Real>(p)),
        units(arena.row<Real>(p)),
        side(arena.row<Real>(p)),
        step(arena.row<Real>(p)) {}

  INLINE void read(One* panel, int size) { responses.read(panel, size, design.rows); }

  OUTLINE Status solve(const One& one, int slot, int steps, const In* start) {
    if (!groups) sort(one.data[kLabels]);
    if (penalty.adopt(one.data)) lipschitz.fill(p, 0);
    if (!one.valid || !penalty.valid) return one.data.refuse(shape), kInvalidInput;
    correlations = responses.correlations[slot], size = one.size();
    bool usable = one.usable && penalty.usable, done = false;
    for (int j : parts<Real>(p)) {
      const Each slope = penalty.slope(j), l1 = slope * penalty.noise;
      usable &= !any((slope != 0) & !(in_range(l1)));
      Each x = 0;
      if (start)
        x = load<Real>(start + j, p - j) - one.data.template parameter<Real>(shape, kLoc, j);
      const Real furthest = one.size() / (1024 * Digits<Real>::kRoundoff);
      point.set(j, where(magnitude(x) < penalty.unit(j) * furthest, x, 0));
    }
    double optimality = 0;
    update_gradient();
    for (int round = 0; usable && !done && round < kMostRounds; ++round) {
      for (int k = 0; k < kMostSweeps && (++steps, sweep() > kSettledSweep * size);) ++k;
      if (!factorise()) break;
      ++steps;
      if (!newton_step()) continue;
      const Verdict verdict = judge(one, optimality);
      done = verdict == Verdict::kRight, usable = verdict != Verdict::kBeyondDigits;
    }
    const Status status = responses.answer(one, point) && done ? kConverged : kUnfinished;
    return one.data.report(status, steps, optimality), status;
  }

 private:
  enum class Verdict { kRight, kNotYet, kBeyondDigits };

  Inverse<Real> inverse;
  int *order, *starts;  // group g has the columns `order[starts[g]]` up to `starts[g + 1]`
  int* members;         // the columns of the active groups, which `units`, `side` and `step` follow
  int groups = 0, count = 0;
  Row<Real> point, neg_gradient, before, correlations = {};
  Row<Real> lipschitz;  // bounds on each group's largest curvature, found when first wanted
  Row<Real> units, side, step;
  double size = 1;

  OUTLINE void sort(const In* labels) {
    for (int g = 0; g <= p + 1; ++g) write(starts + g, 0);
    for (int j = 0; j < p; ++j) {
      const int g = labels[j];
      write(starts + g + 2, starts[g + 2] + 1), groups = greater(groups, g + 1);
    }
    for (int g = 1; g <= p; ++g) write(starts + g + 1, starts[g + 1] + starts[g]);
    for (int j = 0; j < p; ++j) {
      int* const next = starts + int(labels[j]) + 1;
      write(order + *next, j), write(next, *next + 1);
    }
  }

  // Calls `use(j)` for each column of a group that can move.
  template <class Use>
  INLINE void each(int g, Use use) const {
    for (int k = starts[g]; k < starts[g + 1]; ++k)
      if (penalty.unit[order[k]] != 0) use(order[k]);
  }
  template <class Entry>
  INLINE double length(int g, Entry entry) const {
    double squares = 0;
    each(g, [&](int j) { squares += double(entry(j)) * entry(j); });
    return square_root(squares);
  }
  INLINE double length(int g) const {
    return length(g, [&](int j) { return point[j]; });
  }
  INLINE double l1(int g) const {
    double slope = 0;
    each(g, [&](int j) { slope = penalty.slope[j]; });
    return slope * penalty.noise;
  }

  INLINE void subtract_row(int k, Real factor) {
    const Row<Real> gram = design.gram_row(k);
    for (int j : parts<Real>(p))
      neg_gradient.set(j, multiply_add(Each(-factor), gram(j), neg_gradient(j)));
  }

  OUTLINE void update_gradient() {
    for (int j : parts<Real>(p)) neg_gradient.set(j, correlations(j));
    for (int k = 0; k < p; ++k)
      if (point[k] != 0) subtract_row(k, point[k]);
  }

  // Returns the largest move, times its column's length.
  OUTLINE double sweep() {
    double moved = 0;
    for (int g = 0; g < groups; ++g) {
      const double slope = l1(g);
      if (length(g) == 0 && length(g, [&](int j) { return neg_gradient[j]; }) <= slope) continue;
      if (lipschitz[g] == 0)
        each(g, [&](int i) {
          const Row<Real> gram = design.gram_row(i);
          Real total = 0;
          each(g, [&](int j) { total += magnitude(gram[j]); });
          lipschitz.put(g, greater(lipschitz[g], total));
        });
      each(g, [&](int j) { before.put(j, point[j] + neg_gradient[j] / lipschitz[g]); });
      const double reach = length(g, [&](int j) { return before[j]; }) * lipschitz[g];
      const Real kept = reach > slope ? 1 - slope / reach : 0;
      each(g, [&](int j) {
        const Real change = before[j] * kept - point[j];
        point.put(j, before[j] * kept), subtract_row(j, change);
        moved = greater(moved, magnitude(change) * design.lengths[j]);
      });
    }
    return moved;
  }

  // Inverts the Hessian of the active groups, scaled to a unit diagonal. Returns false if too
  // large.
  OUTLINE bool factorise() {
    count = 0;
    for (int g = 0; g < groups; ++g)
      if (l1(g) == 0 || length(g) > 0) each(g, [&](int j) { write(members + count++, j); });
    if (count > kMostActive) return false;
    for (int a = 0; a < count; ++a) {
      const Row<Real> gram = design.gram_row(members[a]);
      inverse.matrix[a].fill(count, 0);
      for (int b = 0; b < count; ++b) inverse.matrix[a].put(b, gram[members[b]]);
    }
    for (int g = 0, a = 0; g < groups; ++g) {
      const double radius = length(g), slope = l1(g);
      const int first = a;
      if (slope == 0 || radius > 0) each(g, [&](int) { ++a; });
      for (int i = first; i < a && slope > 0; ++i)
        for (int j = first; j < a; ++j) {
          const double across =
              (i == j) - point[members[i]] / radius * (point[members[j]] / radius);
          inverse.matrix[i].put(j, inverse.matrix[i][j] + slope / radius * across);
        }
    }
    units.fill(count, 0);
    for (int a = 0; a < count; ++a) units.put(a, 1 / square_root(inverse.matrix[a][a]));
    for (int a = 0; a < count; ++a)
      for (int b : parts<Real>(count))
        inverse.matrix[a].set(b, inverse.matrix[a](b) * units(b) * units[a]);
    inverse.norm = 1, inverse.singular = false;
    if (count) inverse.sweep(count, units, design.rounding + sweep_error<Real>(count));
    return true;
  }

  // Leaves the Newton step, in `units`, in `step`.
  OUTLINE void find_step() {
    for (int g = 0; g < groups; ++g) {
      const double radius = length(g), share = radius > 0 ? l1(g) / radius : 0;
      each(g, [&](int j) { before.put(j, neg_gradient[j] - share * point[j]); });
    }
    side.fill(count, 0), step.fill(count, 0);
    for (int a = 0; a < count; ++a) side.put(a, before[members[a]] * units[a]);
    combine(step, Into::kReplace, side, inverse.matrix, count, count);
  }

  OUTLINE double objective() const {
    double total = 0;
    for (int j = 0; j < p; ++j) total -= point[j] * (double(correlations[j]) + neg_gradient[j]) / 2;
    for (int g = 0; g < groups; ++g) total += l1(g) * length(g);
    return total;
  }

  // Returns whether the step was so short that the Hessian still holds.
  OUTLINE bool newton_step() {
    find_step();
    const double old = objective();
    for (int j : parts<Real>(p)) before.set(j, point(j));
    Real share = 1;
    for (int halvings = 0; halvings <= kMostHalvings; ++halvings) {
      for (int a = 0; a < count; ++a)
        point.put(members[a], before[members[a]] + share * step[a] * units[a]);
      bool is_short = !halvings;
      for (int g = 0; g < groups; ++g) {
        if (l1(g) == 0) continue;
        is_short &=
            length(g, [&](int j) { return point[j] - before[j]; }) <= kShortStep * length(g);
        // A group that would pass through zero stops there.
        double along = 0;
        each(g, [&](int j) { along += double(point[j]) * before[j]; });
        if (along <= 0) each(g, [&](int j) { point.put(j, 0); });
      }
      update_gradient();
      if (is_short || objective() < old) return is_short;
      share = halvings + 1 < kMostHalvings ? share / 4 : 0;
    }
    return false;
  }

  OUTLINE Verdict judge(const One& one, double& optimality) {
    find_step();
    const double scaled = norm<Real>(p, [&](int j) { return point(j) * design.lengths(j); });
    const double reference = responses.answer_size(one, point), left = norm<Real>(count, step);
    const double noise =
        square_root(product_variance<Real>(shape.n) * (size * size + scaled * scaled));
    const double unseen = (1 + kTailDeviations) * inverse.norm * noise;
    const double gradient = norm<Real>(count, side);
    bool hidden = false, violated = false;
    for (int g = 0; g < groups; ++g) {
      if (l1(g) == 0 || length(g) > 0) continue;
      const double excess = length(g, [&](int j) { return neg_gradient[j]; }) - l1(g);
      const double reach = length(g, [&](int j) { return design.lengths[j]; });
      violated |= excess > 0;
      hidden |= excess + reach * (noise + square_root(inverse.norm) * (gradient + noise)) > 0 &&
                reach > 0;
    }
    optimality = size > 0 ? gradient / size : 0;
    if (violated ||
        (!inverse.singular && left > greater(kAllowed * reference / 4, inverse.norm * noise)))
      return Verdict::kNotYet;
    const bool sound = !inverse.singular && design.rounding * inverse.norm < kLargestDrift;
    if (sound && !hidden && left + unseen <= greater(kAllowed, kWorstError) * reference)
      return Verdict::kRight;
    return sound && gradient > noise ? Verdict::kNotYet : Verdict::kBeyondDigits;
  }
};

template <class In, class Real>
using GroupsRung = PanelRung<In, Real, Groups>;

}  // namespace JAXMAP_BUILD
