// Minimises ½ xᵀA x − bᵀx + Σ l1 |x|, A with unit diagonal, by moving one column at a time.
//
// The point is always the minimum over the active columns, given the others. A column is driven
// downhill while the active ones follow it. Each that reaches zero on the way leaves, and the
// driven one becomes active when it reaches its own minimum. So the objective never rises, and a
// column that depends on the active ones pushes one out before any pivot is taken on it.
//
// The tableau is A swept on the active columns. Its row j says how their coefficients, and the
// other columns' gradients, answer to column j. It is kept as the list of its rank-one changes.
#pragma once
#include "inverse.h"
#include "penalty.h"

namespace JAXMAP_BUILD {

enum class Outcome { kSettled, kFull, kOutOfSteps };

// Rounding hardly ever makes a pivot this large.
constexpr double kClearPivot = 0.01;

// The column with the largest `score(j)` above `floor`, or −1.
template <class Real, class Score>
INLINE int best_column(int p, Plain<Real> floor, Score score) {
  RoughPart<Real> best = floor, places = 0, counted = indices<Real>(1);
  for (int j : parts<Real>(p)) {
    const RoughPart<Real> own = score(j);
    places = maximum(places, where(own > best, counted, 0));
    best = maximum(best, own), counted = counted + kPartSize<Real>;
  }
  return largest(where(best == largest(best), places, 0)) - 1;
}

// The active column that reaches zero first as the driven one changes by up to `reach`, or −1.
template <class Real, class Values, class Signs>
INLINE int blocking_column(int p, const Values& value, const Values& driven, const Signs& signs,
                           Real reach) {
  using Number = Plain<Real>;
  auto crosses = [&](int j) { return rough(value(j) - driven(j) * reach) * signs(j) < 0; };
  auto crossing = crosses(0);
  for (int j = kPartSize<Real>; j < p; j += kPartSize<Real>) crossing = crossing | crosses(j);
  if (!some_team(any(crossing))) return -1;
  const Number direction = rough(reach) < 0 ? -1 : 1, least = 1 / Digits<Real>::kHuge;
  return best_column<Real>(p, 0, [&](int j) {
    const RoughPart<Real> rate = rough(driven(j)) * signs(j) * direction;
    return where(crosses(j) & (rate > 0), rate / maximum(rough(value(j)) * signs(j), least), 0);
  });
}

// Makes it negative exactly where active. The others keep their digits, for `least_pivot`.
template <class P, class Flags>
INLINE P settled_diagonal(P diagonal, Flags active) {
  const auto own = rough(diagonal);
  return where(active, P(-maximum(-own, 1)), where(own > 0, diagonal, P(0)));
}

// A point under a penalty with a kink at zero, and what the certificate asks of it.
template <class Real, class Values, class Numbers>
struct Kinked : Shaped {
  using Rough = RoughPart<Real>;

  Values point, neg_gradient;  // x, and b − A x
  Values diagonal;             // the tableau's; in the end, negative exactly where active
  Numbers l1;
  Numbers signs;  // of the active coefficients that have a kink at zero

  // By how much a gradient exceeds `limit`, in a direction that its coefficient may take.
  INLINE Rough excess(Part<Real> gradient, Rough limit) const {
    if (shape.positive) return rough(gradient - limit);
    if constexpr (kIsTwofold<Real>)
      return rough(where(rough(gradient) < 0, -gradient, gradient) - limit);
    else
      return magnitude(gradient) - limit;
  }

  INLINE Rough excess_at(int j) const { return excess(neg_gradient(j), l1(j)); }
  INLINE Rough violation(int j) const {
    const Rough x = rough(point(j)), away = rough(neg_gradient(j) - where(x < 0, -l1(j), l1(j)));
    return where(x == 0, maximum(excess_at(j), 0), magnitude(away));
  }
  INLINE Rough room(int j) const {
    return where(signs(j) == 0, Digits<Real>::kHuge, magnitude(rough(point(j))));
  }
  INLINE bool strays(int j) const {
    return any((rough(diagonal(j)) >= 0) & (rough(point(j)) != 0));
  }
  INLINE Plain<Real> constraint_error() const { return 0; }
};

template <class In, class Real>
struct ActiveSet : Kinked<Real, Row<Real>, Row<Plain<Real>>> {
  using Number = Plain<Real>;
  using Base = Kinked<Real, Row<Real>, Row<Number>>;
  using Base::diagonal, Base::excess, Base::l1, Base::neg_gradient, Base::p, Base::point,
      Base::shape, Base::signs;
  using typename Base::Rough;
  static constexpr Number kHuge = Digits<Real>::kHuge;

  Design<In, Real>& design;
  const Penalty<In, Real>& penalty;

  int steps = 0, step_limit = 0;
  Number slack = 0;       // a smaller violation brings no column in
  bool singular = false;  // whether the columns with no penalty depend on each other

  INLINE ActiveSet(Design<In, Real>& design, const Penalty<In, Real>& penalty, Arena& arena)
      : Base{design.shape,
             arena.row<Real>(design.p),
             arena.row<Real>(design.p),
             arena.row<Real>(design.p),
             arena.row<Number>(design.p),
             arena.row<Number>(design.p)},
        design(design),
        penalty(penalty),
        active(arena.row<Number>(p)),
        bar(arena.row<Number>(p)),
        driven(arena.row<Real>(p)),
        changes(arena.matrix<Real>(shape.history, p)),
        shares(arena.matrix<Real>(shape.history, p)) {}

  INLINE void constrain_gradient() const {}

  // Starts a fresh tableau from `point` and `neg_gradient`, and goes on until no column is
  // violated. This spoils `neg_gradient`.
  INLINE Outcome minimise() {
    count = 0, singular = false;
    bool any_flat = false, any_started = false;
    for (int j : parts<Real>(p)) {
      const Rough unit = penalty.unit(j);
      diagonal.set(j, (design.squares(j) + penalty.ridge(j)) * unit * unit);
      signs.set(j, 0), active.set(j, 0), bar.set(j, where(unit == 0, kHuge, l1(j)));
      any_flat |= !shape.positive && any(bar(j) == 0);
      any_started |= any(rough(point(j)) != 0);
    }
    // The columns with no penalty come first, then those of a warm start, then the most violated.
    Outcome outcome = Outcome::kSettled;
    for (int next = any_flat ? 0 : any_started ? p : 2 * p; outcome == Outcome::kSettled;) {
      while (next < 2 * p && !(next < p ? is_flat(next) : is_started(next - p))) ++next;
      const bool forced = next < 2 * p;
      const int k =
          forced ? next++ % p
                 : best_column<Real>(p, slack, [&](int j) { return excess(value()(j), bar(j)); });
      if (k < 0) break;
      outcome = drive(k, forced);
    }
    for (int j : parts<Real>(p)) {
      const auto in = active(j) != 0;
      point.set(j, where(in, where(rough(value()(j)) * signs(j) < 0, 0, value()(j)), point(j)));
      settle_diagonal(j);
    }
    return outcome;
  }

  // After `minimise`: about the largest eigenvalue of the active columns' inverse, by one step of
  // power iteration from the column with the largest diagonal entry.
  OUTLINE double largest_gain() {
    const int k = best_column<Real>(p, 0, [&](int j) { return -rough(diagonal(j)); });
    tableau_row(driven, k);
    driven.put(k, diagonal[k]);
    return (growth_of_rounding() - 1) / -rough(diagonal[k]);
  }

  // After `minimise`: the least curvature that is left in the inactive columns with `chosen(j) > 0`
  // as they join the active ones in turn. It is 0 if the tableau has no room for them.
  template <class Chosen>
  OUTLINE Number least_pivot(Chosen chosen) {
    const int kept = count;
    Number least = 1;
    for (int k = -1; least > 0; ++count) {
      k = best_column<Real>(p, 0, [&](int j) {
        const Rough place = indices<Real>(j);
        return where((chosen(j) > 0) & (place > Number(k)), Number(p) - place, 0);
      });
      if (k < 0) break;
      Real pivot = diagonal[k];
      for (int c = kept; c < count; ++c) pivot = pivot + shares[c][k] * changes[c][k];
      least = count < shape.history ? lesser(least, rough(pivot)) : 0;
      if (!(least > 0)) break;
      const Row<Real> change = changes[count];
      const Part<Real> weight = Real(-1) / pivot;
      tableau_row(change, k);
      for (int j : parts<Real>(p)) shares[count].set(j, change(j) * weight);
    }
    return count = kept, least;
  }

 protected:
  Row<Number> active;  // 1 or 0
  Row<Number> bar;     // l1 for the columns that may be driven, and huge for the others
  Row<Real> driven;    // the tableau's row for the column that is being driven
  // Off its diagonal, the tableau is A + Σ share changeᵀ over the first `count` rows of these.
  Matrix<Real> changes, shares;
  int count = 0;

  // The coefficient of each active column and the gradient of each other, which move alike.
  INLINE Row<Real> value() const { return neg_gradient; }
  INLINE bool is_flat(int k) const { return !shape.positive && bar[k] == 0; }
  INLINE bool is_started(int k) const { return rough(point[k]) != 0 && bar[k] < kHuge; }

  INLINE void settle_diagonal(int j) const {
    diagonal.set(j, settled_diagonal(diagonal(j), active(j) != 0));
  }

  INLINE void tableau_row(Row<Real> out, int k) {
    const Row<Real> gram = design.gram_row(k);
    const Rough unit = penalty.unit[k];
    for (int j : parts<Real>(p)) out.set(j, gram(j) * penalty.unit(j) * unit);
    combine<Real>(out, Into::kAdd, shares.entries + k, shares.stride, changes, count, p);
  }

  // Makes column k active, or inactive again, given its row of the tableau.
  INLINE void sweep(int k, Row<Real> row, Number sign) {
    const bool entering = active[k] == 0;
    const Real pivot = diagonal[k], weight = Real(-1) / pivot,
               own = entering ? pivot - 1 : pivot + 1;
    const Row<Real> change = changes[count], share = shares[count];
    for (int j : parts<Real>(p)) {
      const Part<Real> part = row(j), scaled = part * weight;
      change.set(j, part), share.set(j, scaled);
      diagonal.set(j, multiply_add(scaled, part, diagonal(j)));
    }
    change.put(k, own), share.put(k, own * weight), diagonal.put(k, weight);
    signs.put(k, sign), active.put(k, entering), bar.put(k, entering ? kHuge : l1[k]);
    ++count;
  }

  // The driven column's pivot carries the rounding of each active column that goes to make it up.
  OUTLINE Number growth_of_rounding() const {
    const double length = norm<Real>(p, [&](int j) { return rough(driven(j)) * active(j); });
    return 1 + length * length;
  }

  // Leaves a column where it is, until there is a fresh tableau.
  INLINE Outcome give_up(int k, Real own, Real own_neg_gradient) {
    point.put(k, own), neg_gradient.put(k, own_neg_gradient), bar.put(k, kHuge);
    return Outcome::kSettled;
  }

  INLINE Outcome drive(int k, bool forced) {
    Real own = point[k], own_neg_gradient = neg_gradient[k];
    Number sign = rough(rough(own) != 0 ? own : own_neg_gradient) < 0 ? -1 : 1;
    if (is_flat(k)) sign = 0;
    tableau_row(driven, k);
    for (;;) {
      if (count == shape.history) return point.put(k, own), Outcome::kFull;
      const Real slope = own_neg_gradient - sign * l1[k], pivot = diagonal[k];
      const Number growth = rough(pivot) < Number(kClearPivot) ? growth_of_rounding() : 1;
      const Number smallest = (kSmallestPivot + growth) * design.rounding;
      const bool curved = rough(pivot) > smallest;
      // Of dependent columns that tie, one may as well go to zero, and stay there.
      const bool ties =
          !curved && sign != 0 && magnitude(rough(slope)) <= slack * square_root(growth);
      if (ties && rough(own) == 0) return give_up(k, own, own_neg_gradient);
      Real change = slope / (curved ? pivot : Real(smallest));
      const bool returns = ties || rough(own + change) * sign < 0;
      if (returns) change = -own;
      const int blocker = blocking_column(p, value(), driven, signs, change);
      if (blocker >= 0) {
        const Real left = value()[blocker];
        change = rough(left) * signs[blocker] > 0 ? left / driven[blocker] : Real(0);
      } else if (!curved && !returns) {
        singular |= sign == 0;
        return give_up(k, own, own_neg_gradient);
      }
      if (!forced || blocker >= 0 || returns) {
        if (steps >= step_limit) return point.put(k, own), Outcome::kOutOfSteps;
        ++steps;
      }

      for (int j : parts<Real>(p)) value().set(j, value()(j) - driven(j) * change);
      own = own + change, own_neg_gradient = own_neg_gradient - pivot * change;
      if (blocker < 0) {
        if (!returns) sweep(k, driven, sign);
        value().put(k, returns ? own_neg_gradient : own), point.put(k, 0);
        return Outcome::kSettled;
      }
      remove(blocker, k);
    }
  }

  // Takes out an active column that has reached zero, while column k is being driven.
  OUTLINE void remove(int blocker, int k) {
    const Row<Real> change = changes[count];
    neg_gradient.put(blocker, signs[blocker] * l1[blocker]);
    tableau_row(change, blocker);
    sweep(blocker, change, 0);
    const Part<Real> share = shares[count - 1][k];
    for (int j : parts<Real>(p)) driven.set(j, multiply_add(share, change(j), driven(j)));
  }
};

}  // namespace JAXMAP_BUILD
