// The active-set method for coefficients between bounds, and with a given sum.
//
// An inactive column rests at a bound or at its kink, and an active one lies in a segment between
// two of those. The sum is `normal · x = level`. A is taken with `normal normalᵀ` added, which
// changes nothing on that plane and makes the active columns independent. The sum's multiplier
// follows each driven column as the active ones do, through its own row of the tableau.
#pragma once
#include "active_set.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
struct BoundedSet : ActiveSet<In, Real> {
  using Base = ActiveSet<In, Real>;
  using Base::active, Base::bar, Base::changes, Base::count, Base::neg_gradient, Base::design,
      Base::diagonal, Base::driven, Base::kHuge, Base::l1, Base::p, Base::penalty, Base::point,
      Base::shape, Base::shares, Base::signs, Base::slack, Base::steps, Base::value;
  using typename Base::Number, typename Base::Rough;

  Row<Number> lower, upper, normal;
  Real level = 0, multiplier = 0;

  INLINE BoundedSet(Design<In, Real>& design, const Penalty<In, Real>& penalty, Arena& arena)
      : Base(design, penalty, arena),
        lower(arena.row<Number>(p)),
        upper(arena.row<Number>(p)),
        normal(arena.row<Number>(p)),
        floors(arena.row<Number>(p)),
        ceilings(arena.row<Number>(p)),
        tie(arena.row<Real>(p)),
        followed(arena.row<Real>(p)) {}

  // Whether anything satisfies a dataset's constraints, given the rounding of their terms.
  OUTLINE bool is_feasible(const Dataset<In>& data) const {
    bool feasible = !has(shape, kTotal) || is_finite(*data[kTotal]);
    Lanes<double> least = 0, most = 0;
    for (int j : parts<double>(p)) {
      const auto low = data.template parameter<double>(shape, kLower, j);
      const auto high = data.template parameter<double>(shape, kUpper, j);
      feasible &=
          !any(!((high >= low) & (is_finite(low) | (low < 0)) & (is_finite(high) | (high > 0))));
      least = least + (low - magnitude(low) * (2 * Digits<In>::kRoundoff));
      most = most + (high + magnitude(high) * (2 * Digits<In>::kRoundoff));
    }
    if (!has(shape, kTotal)) return feasible;
    return feasible && sum(least) <= *data[kTotal] && *data[kTotal] <= sum(most);
  }

  // Reads the constraints, and moves `point` inside them. `gain` is that of the response.
  OUTLINE void confine(const Dataset<In>& data, Number gain, Row<Real> correlations) {
    Part<Real> locs = 0;
    Rough longest = 0;
    for (int j : parts<Real>(p)) {
      const Rough loc = data.template parameter<Real>(shape, kLoc, j), unit = penalty.unit(j);
      auto scaled = [&](Operand bound) {
        const Rough x = (data.template parameter<Real>(shape, bound, j) - loc) / design.gain_at(j) *
                        gain / unit;
        return where(unit == 0, 0, -maximum(-maximum(x, -kHuge), -kHuge));
      };
      lower.set(j, scaled(kLower)), upper.set(j, scaled(kUpper));
      point.set(j, -maximum(-maximum(rough(point(j)), lower(j)), -upper(j)));
      normal.set(j, has(shape, kTotal) ? unit * design.gain_at(j) : 0);
      locs = locs + loc, longest = maximum(longest, normal(j));
    }
    multiplier = 0;
    if (largest(longest) == 0) return;
    const Number peak = largest(longest);
    const Number length = peak * norm<Real>(p, [&](int j) { return normal(j) / peak; });
    for (int j : parts<Real>(p)) normal.set(j, normal(j) / length);
    level = (Real(*data[kTotal]) - sum(locs)) * Real(gain / length);
    // What is missing goes to the columns that fit y best, as far as they have room.
    for (int turns = 0; turns < p; ++turns) {
      const Real missing = shortfall();
      const Number way = rough(missing) < 0 ? -1 : 1;
      const Row<Number> ends = way < 0 ? lower : upper;
      const int k = best_column<Real>(p, -kHuge, [&](int j) {
        return where(rough(point(j)) != ends(j), rough(correlations(j)) * penalty.unit(j) * way,
                     -kHuge);
      });
      if (k < 0 || rough(missing) == 0) break;
      const Real moved = point[k] + missing / Real(normal[k]);
      const bool fits = (rough(moved) - ends[k]) * way < 0;
      point.put(k, fits ? moved : Real(ends[k]));
      if (fits) break;
    }
  }

  // Writes the bounds themselves over coefficients that rest on them, and makes the sum exact.
  OUTLINE void write_exactly(const Dataset<In>& data) const {
    Lanes<double> total = 0;
    for (int j : parts<Real>(p)) {
      const Rough low = data.template parameter<Real>(shape, kLower, j), x = rough(point(j));
      const Rough high = data.template parameter<Real>(shape, kUpper, j);
      const Rough coef = -maximum(-maximum(load<Real>(data[kCoef] + j, p - j), low), -high);
      const auto moves = penalty.unit(j) != 0;
      store(data[kCoef] + j,
            where(moves & (x == lower(j)), low, where(moves & (x == upper(j)), high, coef)), p - j);
    }
    const int k = best_column<Real>(p, 0, [&](int j) { return normal(j) * active(j); });
    if (k < 0) return;
    for (int j : parts<double>(p))
      total = total + where(indices<double>(j) == k, 0, load<double>(data[kCoef] + j, p - j));
    auto bound = [&](Operand side) { return data[side][k * (shape.per_feature >> side & 1)]; };
    write(data[kCoef] + k,
          lesser(greater(In(*data[kTotal] - sum(total)), bound(kLower)), bound(kUpper)));
  }

  // By how much each gradient exceeds the slope of a way that its coefficient may go from rest.
  INLINE Rough excess_at(int j) const {
    const Rough x = rough(point(j)), slope = l1(j);
    const Rough up = rough(neg_gradient(j) - where(x < 0, -slope, slope));
    const Rough down = -rough(neg_gradient(j) - where(x > 0, slope, -slope));
    return maximum(where(x < upper(j), up, -kHuge), where(x > lower(j), down, -kHuge));
  }

  INLINE Rough violation(int j) const {
    return where(active(j) != 0, magnitude(rough(neg_gradient(j) - signs(j) * l1(j))),
                 maximum(excess_at(j), 0));
  }

  // How far each active coefficient is from leaving its segment.
  INLINE Rough room(int j) const {
    return where(active(j) == 0, kHuge,
                 -maximum(floors(j) - rough(point(j)), rough(point(j)) - ceilings(j)));
  }

  INLINE bool strays(int) const { return false; }

  // Takes the multiplier's part off a fresh `neg_gradient`.
  INLINE void constrain_gradient() const {
    if (!has(shape, kTotal)) return;
    for (int j : parts<Real>(p))
      neg_gradient.set(j, neg_gradient(j) - Part<Real>(multiplier) * normal(j));
  }

  // The error in the sum, as the gradient that would move the answer as far.
  INLINE double constraint_error() const {
    if (!has(shape, kTotal) || !members) return 0;
    const double terms = norm<Real>(p, [&](int j) { return rough(point(j)) * normal(j); });
    return (magnitude(rough(shortfall())) + Digits<Real>::kRoundoff * terms) /
           square_root(-double(rough(corner)));
  }

  INLINE Outcome minimise() {
    count = has(shape, kTotal), members = 0, corner = 0;
    for (int j : parts<Real>(p)) {
      const Rough unit = penalty.unit(j);
      diagonal.set(j, (design.squares(j) + penalty.ridge(j)) * unit * unit +
                          Part<Real>(normal(j)) * normal(j));
      signs.set(j, 0), active.set(j, 0), bar.set(j, where(unit == 0, Rough(kHuge), 0));
      floors.set(j, 0), ceilings.set(j, 0);
      tie.set(j, normal(j)), changes[0].set(j, normal(j)), shares[0].set(j, normal(j));
    }
    // The columns that start inside a segment come first, then the most violated.
    Outcome outcome = Outcome::kSettled;
    for (int next = 0; outcome == Outcome::kSettled;) {
      while (next < p && (active[next] != 0 || is_at_rest(next))) ++next;
      const bool forced = next < p;
      const int k = forced ? next++ : best_column<Real>(p, slack, [&](int j) {
        return where(bar(j) < kHuge, excess_at(j), 0);
      });
      if (k < 0) break;
      outcome = drive(k, forced);
    }
    for (int j : parts<Real>(p)) {
      const auto in = active(j) != 0;
      const Part<Real> x = value()(j);
      point.set(j, where(in,
                         where(rough(x) < floors(j), floors(j),
                               where(rough(x) > ceilings(j), ceilings(j), x)),
                         point(j)));
      this->settle_diagonal(j);
    }
    return outcome;
  }

 private:
  Row<Number> floors, ceilings;  // the ends of the active columns' segments
  Row<Real> tie;                 // the multiplier's row of the tableau
  Row<Real> followed;            // `driven`, with the multiplier following
  Real corner = 0;               // the multiplier's diagonal entry
  int members = 0;

  INLINE Real shortfall() const {
    Part<Real> terms = 0;
    for (int j : parts<Real>(p)) terms = terms + point(j) * normal(j);
    return level - sum(terms);
  }

  INLINE bool is_at_rest(int k) const {
    const Number x = rough(point[k]);
    return x == lower[k] || x == upper[k] || (x == 0 && l1[k] != 0);
  }

  INLINE void sweep(int k, Row<Real> row, Number sign) {
    members += active[k] == 0 ? 1 : -1;
    Base::sweep(k, row, sign);
    if (!has(shape, kTotal)) return;
    const Real own = tie[k];
    for (int j : parts<Real>(p))
      tie.set(j, multiply_add(Part<Real>(own), shares[count - 1](j), tie(j)));
    corner = members ? corner + own * own * diagonal[k] : Real(0);
  }

  // The active column that first leaves its segment as the driven one changes by `reach`, or −1.
  INLINE int first_to_block(Real reach) const {
    if (has(shape, kTotal) && !members) return -1;
    return best_column<Real>(p, 0, [&](int j) {
      const Rough move = rough(-followed(j) * reach);
      const Rough room = maximum(
          where(move < 0, rough(value()(j) - floors(j)), -rough(value()(j) - ceilings(j))), 0);
      return where((active(j) != 0) & (magnitude(move) > room), 1 - room / magnitude(move), 0);
    });
  }

  INLINE Outcome drive(int k, bool forced) {
    Real own = point[k], own_neg_gradient = neg_gradient[k];
    const Number x = rough(own);
    // The segment that it goes into.
    const bool positive =
        x > 0 || (x == 0 && upper[k] > 0 && (lower[k] == 0 || rough(own_neg_gradient) > 0));
    const Number sign = l1[k] == 0 ? 0 : positive ? 1 : -1;
    floors.put(k, sign > 0 ? greater<Number>(lower[k], 0) : lower[k]);
    ceilings.put(k, sign < 0 ? lesser<Number>(upper[k], 0) : upper[k]);
    this->tableau_row(driven, k);
    for (;;) {
      if (count == shape.history) return point.put(k, own), Outcome::kFull;
      const Real slope = own_neg_gradient - sign * l1[k];
      // With no active column to make up the sum, only the multiplier can move.
      const bool alone = has(shape, kTotal) && !members;
      const Real rate = !has(shape, kTotal) ? Real(0) : alone ? Real(1) / tie[k] : -tie[k] / corner;
      const Number growth = rough(diagonal[k]) < kClearPivot ? this->growth_of_rounding() : 1;
      const Number smallest = (kSmallestPivot + growth) * design.rounding;
      const bool curved = rough(diagonal[k]) > smallest;
      if (!curved && (alone || magnitude(rough(slope)) <= slack * square_root(growth)))
        return forced
                   ? (point.put(k, own), neg_gradient.put(k, own_neg_gradient), Outcome::kSettled)
                   : this->give_up(k, own, own_neg_gradient);
      const Real pivot = alone ? Real(1) : diagonal[k] + rate * tie[k];
      for (int j : parts<Real>(p))
        followed.set(j, tie(j) * rate + (alone ? Part<Real>(0) : driven(j)));
      Real change = slope / (curved ? pivot : pivot - diagonal[k] + Real(smallest));
      const Number end = rough(change) < 0 ? floors[k] : ceilings[k];
      const bool rests = !alone && magnitude(rough(change)) >= magnitude(rough(Real(end) - own));
      if (rests) change = Real(end) - own;
      const int blocker = first_to_block(change);
      Number stop = 0;
      if (blocker >= 0) {
        stop = rough(followed[blocker] * change) > 0 ? floors[blocker] : ceilings[blocker];
        const Real shorter = (value()[blocker] - Real(stop)) / followed[blocker];
        change = (rough(shorter) > 0) == (rough(change) > 0) ? shorter : Real(0);
      } else if (!curved && !rests) {
        return this->give_up(k, own, own_neg_gradient);
      }
      if (!forced || blocker >= 0 || rests) {
        if (steps >= this->step_limit) return point.put(k, own), Outcome::kOutOfSteps;
        ++steps;
      }

      for (int j : parts<Real>(p)) value().set(j, value()(j) - followed(j) * change);
      multiplier = multiplier + rate * change, own_neg_gradient = own_neg_gradient - pivot * change;
      if (!alone) own = own + change;
      if (blocker < 0) {
        if (!rests) sweep(k, driven, sign);
        value().put(k, rests ? own_neg_gradient : own), point.put(k, Real(end));
        return Outcome::kSettled;
      }
      const Row<Real> row = changes[count];
      neg_gradient.put(blocker, signs[blocker] * l1[blocker]), point.put(blocker, Real(stop));
      this->tableau_row(row, blocker);
      sweep(blocker, row, 0);
      const Part<Real> share = shares[count - 1][k];
      for (int j : parts<Real>(p)) driven.set(j, multiply_add(share, row(j), driven(j)));
    }
  }
};

}  // namespace JAXMAP_BUILD
