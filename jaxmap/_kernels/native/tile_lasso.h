// A lasso or an elastic net as the first rung on a GPU: the method of `active_set.h`, from `loc`,
// with the whole tableau in registers. Each turn of its loop is one sweep for every team.
#pragma once
#include "certificate.h"
#include "tile_tableau.h"

namespace JAXMAP_BUILD {

template <class T>
struct TiledLasso : Posed<T>, Kinked<T, Held<T>, Held<T>> {
  using Base = Posed<T>;
  using Method = Kinked<T, Held<T>, Held<T>>;
  using Base::moments, Base::tableau, Base::unit, Method::diagonal, Method::l1,
      Method::neg_gradient, Method::point, Method::signs;
  using typename Base::Each;
  static constexpr bool kCounts = false;
  static constexpr T kHuge = Digits<T>::kHuge;

  INLINE TiledLasso(const Place<T>& data, const Moments<T>& moments)
      : Base(data, moments), Method{Known()} {}

  INLINE void solve() {
    bool faint = false;
    each_part([&](int j) {
      const Each penalty = this->slope(j) * this->noise, scaled = penalty * unit(j);
      faint |= ((this->slope(j) != 0) & (penalty < 1 / Digits<T>::kRange)).flags;
      faint |= unit(j).value != 0 && !in_range(moments.squares(j)).flags;
      l1.set(j, where(scaled < Digits<T>::kRange, scaled, Digits<T>::kRange));
    });
    this->ordinary &= !any(Mask<T>{faint});
    const T extent = this->size(), size = extent > 0 ? extent : 1;
    const bool settled = minimise(T(kSlackRoundings) * Base::kRoundoff * size);

    const Held<T> offset = [&](int j) { return point(j) * unit(j); };
    const Held<T> explained = moments.times(offset), coef = this->coefficients(point);
    neg_gradient = [&](int j) {
      return (this->side(j) - offset(j) * this->ridge(j) - explained(j)) * unit(j);
    };
    const T growth = moments.growth, variance = product_variance<T, T>(moments.rows.n);
    const Certificate<T, T, T, TiledLasso, Base> certificate{
        *this, *this, this->rounding, growth * growth * variance, size, this->answer_size(coef)};
    const T gap = certificate.gap();

    // No entry of the scaled Hessian is over 1, which bounds the cost of rounding the answer.
    const T rounded = total_of<T>([&](int j) {
                        const Each change = (coef(j) - this->loc(j)) / unit(j) - point(j);
                        return where(point(j) == 0, 0, magnitude(change));
                      }) /
                      size;
    const T cancelled = this->loc_length > 0 ? 2 * this->rounding : 0;
    const T share = greater<T>(this->target_squares / size / size - cancelled, 0);
    const T allowed = allowed_gap<T, T>(square_root(share), this->rounding);
    const bool good = extent == 0 || gap + rounded * rounded / 2 <= allowed;
    const T optimality = worst_violation<T>(*this) / size;
    this->report(coef, this->intercept_of(coef), settled && good, steps, optimality);
  }

  // As `ActiveSet::largest_gain`.
  INLINE T largest_gain() const {
    const int k = best_column<T>(kColumns, 0, [&](int j) { return -diagonal(j); });
    const T own = diagonal[k];
    return squares_of_active(tableau.publish(k, own)) / -own;
  }

 private:
  Held<T> active;  // 1 or 0
  int steps = 0;

  INLINE T squares_of_active(const Held<T>& row) const {
    return total_of<T>([&](int j) { return where(active(j) == 0, 0, row(j) * row(j)); });
  }
  static INLINE void put(Held<T>& row, int k, T entry) {
    row = [&](int j) { return j + lane() == k ? Each(entry) : row(j); };
  }

  // Returns whether it ended with no column violated. Dependent columns are for the next rung.
  INLINE bool minimise(T slack) {
    tableau.load(unit);
    active = signs = [](int) { return 0; };
    // The coefficient of each active column and the gradient of each other.
    Held<T> value = [&](int j) { return this->side(j) * unit(j); };
    int k = -1;  // the driven column, which has moved to `own`
    T own = 0, sign = 0;
    bool sound = this->ordinary;
    NO_UNROLL
    for (int sweeps = 0;; ++sweeps) {
      // The columns with no penalty come first.
      const int next = best_column<T>(kColumns, slack, [&](int j) {
        const Each excess = this->excess(value(j), l1(j));
        const Each urge = Known::positive ? excess : where(l1(j) == 0, kHuge, excess);
        return where((active(j) != 0) | (unit(j) == 0), 0, urge);
      });
      const bool begins = k < 0;
      k = begins ? next : k;
      sound &= k < 0 || sweeps < 2 * kColumns + 16;
      k = sound ? k : -1;
      if (!some_team(k >= 0)) break;

      const T pivot = tableau.diagonal[k], pull = value[k], penalty = l1[k];
      if (begins) own = 0, sign = !Known::positive && penalty == 0 ? 0 : pull < 0 ? -1 : 1;
      Held<T> row = tableau.publish(k, pivot - 1), driven = row;
      put(driven, k, pivot);
      T growth = 1;
      if (some_team(k >= 0 && pivot < T(kClearPivot))) growth += squares_of_active(driven);
      const T smallest =
          (T(kSmallestPivot) + (pivot < T(kClearPivot) ? growth : 1)) * this->rounding;
      T change = (pull - sign * penalty) / greater(pivot, smallest);

      const int leaving = blocking_column(kColumns, value, driven, signs, k < 0 ? 0 : change);
      T leaving_pivot = 0, leaving_pull = 0;
      if (some_team(leaving >= 0)) {
        const T left = value[leaving], rate = driven[leaving], its_sign = signs[leaving];
        leaving_pivot = tableau.diagonal[leaving], leaving_pull = its_sign * l1[leaving];
        if (leaving >= 0) change = left * its_sign > 0 ? left / rate : 0;
        // A team with no column to remove publishes none, and keeps its line.
        row = tableau.publish(leaving, leaving_pivot + 1);
      }
      const bool enters = leaving < 0;
      sound &= k < 0 || ((!enters || pivot > smallest) && (own + change) * sign >= 0);
      k = sound ? k : -1;

      // A team with nothing to do sweeps a row of zeros.
      const int swept = k < 0 ? -1 : enters ? k : leaving;
      row = [&](int j) { return k < 0 ? 0 : row(j); };
      tableau.sweep(swept, row, k < 0 ? 0 : -1 / (enters ? pivot : leaving_pivot));
      value = [&](int j) { return k < 0 ? value(j) : value(j) - driven(j) * change; };
      own += change, steps += k >= 0 && (sign != 0 || !enters);
      put(value, swept, enters ? own : leaving_pull);
      put(active, swept, enters), put(signs, swept, enters ? sign : 0);
      k = enters ? -1 : k;
    }
    point = [&](int j) { return where((active(j) == 0) | (value(j) * signs(j) < 0), 0, value(j)); };
    diagonal = [&](int j) { return settled_diagonal(tableau.diagonal(j), active(j) != 0); };
    return sound;
  }
};

template <class In, class Real>
using TiledLassoRung = TiledLasso<Real>;

}  // namespace JAXMAP_BUILD
