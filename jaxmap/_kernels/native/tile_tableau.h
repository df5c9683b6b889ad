// A dataset's Hessian, scaled to a unit diagonal, with each row in its column's thread's registers.
// Sweeps are as in `inverse.h`, and one column is swept at a time.
#pragma once
#include "gaussian.h"
#include "tile_gram.h"

namespace JAXMAP_BUILD {

template <class T>
struct Tableau {
  Rows<T>& rows;
  T entries[kOwned][kColumns];
  // A swept column's entry here is minus the inverse's, while that in `entries` is 2 more.
  Held<T> diagonal;

  INLINE Tableau(Rows<T>& rows) : rows(rows) {}

  // Whatever the Gram matrix's diagonal lacks of 1 in these units is the ridge.
  INLINE void load(const Held<T>& unit) {
    const T* const units = rows.spread(unit);
    each_part([&](int j) {
      const T* const row = rows.own.gram[column_of(j)];
      UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const bool own = c / kTeam == j / kTeam && c % kTeam == lane();
        entries[j / kTeam][c] = own ? 1 : row[c] * unit(j).value * units[c];
      }
      diagonal.set(j, 1);
    });
  }

  // Shows row k to the team, with `own` in column k, and returns it.
  INLINE Held<T> publish(int k, T own) const {
    barrier();
    each_part([&](int j) {
      if (j + lane() != k) return;
      UNROLL
      for (int c = 0; c < kColumns; ++c) rows.own.line[c] = entries[j / kTeam][c];
      rows.own.line[k] = own;
    });
    barrier();
    return [&](int j) { return is_column(j) ? rows.own.line[j + lane()] : 0; };
  }

  // Sweeps on the row that was published last, whose own entry was the pivot less 1, or plus 1 to
  // undo a sweep. `weight` is −1 over the pivot. With k < 0 and a row of zeros, nothing changes.
  INLINE void sweep(int k, const Held<T>& row, T weight) {
    each_part([&](int j) {
      const Lanes<T> share = row(j) * weight;
      UNROLL
      for (int c = 0; c < kColumns; ++c) {
        T& entry = entries[j / kTeam][c];
        entry = native::multiply_add(share.value, rows.own.line[c], entry);
      }
      diagonal.set(j, j + lane() == k ? weight : multiply_add(share, row(j), diagonal(j)));
    });
  }

  // Sweeps every column in order, and calls `use(k, row, pivot)` before each. Returns the inverse's
  // Frobenius norm, which is huge if a pivot was not above `smallest`.
  template <class Use>
  INLINE T invert(T smallest, Use use) {
    bool sound = true;
    NO_UNROLL
    for (int k = 0; k < kColumns; ++k) {
      const T pivot = diagonal[k];
      const Held<T> row = publish(k, pivot - 1);
      sound &= pivot > smallest;
      use(k, row, pivot);
      sweep(k, row, -1 / pivot);
    }
    const T squares = total_of<T>([&](int j) {
      T own = -4 * (1 + diagonal(j).value);
      UNROLL
      for (int c = 0; c < kColumns; ++c)
        own = native::multiply_add(entries[j / kTeam][c], entries[j / kTeam][c], own);
      return is_column(j) ? own : 0;
    });
    return sound ? square_root(squares) : Digits<T>::kHuge;
  }

  // After `invert`.
  INLINE Held<T> inverse_times(const Held<T>& vector) const {
    const T* const all = rows.spread(vector);
    return [&](int j) {
      T total = 2 * vector(j).value;
      UNROLL
      for (int c = 0; c < kColumns; ++c)
        total = native::multiply_add(-entries[j / kTeam][c], all[c], total);
      return total;
    };
  }
};

// What the first rung's solvers share: the prior, as in `penalty.h`, and y against `loc`, as in
// `response.h`. Whatever is out of the ordinary is left to the next rung.
template <class T>
struct Posed {
  using Number = T;
  using Each = Lanes<T>;
  static constexpr T kRoundoff = Digits<T>::kRoundoff;

  const Place<T>& data;
  const Moments<T>& moments;
  Tableau<T> tableau;
  Held<T> loc, ridge, slope, unit;
  Held<T> side;  // Zᵀ target
  const T noise, rounding, y_length;
  T loc_length = 0, target_squares;
  bool ordinary;

  INLINE Posed(const Place<T>& data, const Moments<T>& moments)
      : data(data),
        moments(moments),
        tableau(moments.rows),
        side(moments.correlations),
        noise(*data[kNoise]),
        rounding(moments.growth * product_error<T, T>(moments.rows.n)),
        y_length(square_root(moments.y_squares)),
        target_squares(moments.y_squares) {
    const Held<T> ones = [](int) { return 1; };
    const bool gaussian = has(Known(), kGaussianScale), laplace = has(Known(), kLaplaceScale);
    const Held<T> wide = gaussian ? data.parameter(kGaussianScale) : ones;
    const Held<T> sharp = laplace ? data.parameter(kLaplaceScale) : ones;
    loc = [](int) { return 0; };
    if (kHasY) loc = data.parameter(kLoc);
    bool odd = false, moved = false;
    each_part([&](int j) {
      const Mask<T> held = (wide(j) == 0) | (sharp(j) == 0);
      const Each root = gaussian ? noise / wide(j) : 0, diagonal = moments.squares(j) + root * root;
      ridge.set(j, where(held, 0, root * root));
      slope.set(j, laplace ? where(held, 0, noise / sharp(j)) : 0);
      unit.set(j, where(held, 0, 1 / square_root(diagonal)));
      const Mask<T> valid = (wide(j) >= 0) & (sharp(j) >= 0) & is_finite(moments.squares(j));
      odd |= !(valid & (held | in_range(diagonal))).flags, moved |= loc(j).value != 0;
    });
    const bool has_loc = any(Mask<T>{moved});
    ordinary = !any(Mask<T>{odd}) & moments.ordinary & (noise > 0) & is_finite(Each(noise)).flags;
    if (some_team(has_loc)) {
      const Held<T> explained = moments.times(loc);
      side = [&](int j) { return side(j) - explained(j); };
      loc_length = scaled_length(loc);
      target_squares -=
          total_of<T>([&](int j) { return loc(j) * (moments.correlations(j) + side(j)); });
    }
    ordinary &= in_range(Each(size() * size())).flags || (moments.y_sizes == 0 && !has_loc);
  }

  INLINE T size() const { return y_length + loc_length; }
  INLINE T length(const Held<T>& row) const {
    return square_root(total_of<T>([&](int j) { return row(j) * row(j); }));
  }
  INLINE T scaled_length(const Held<T>& coef) const {
    return square_root(total_of<T>([&](int j) { return coef(j) * moments.squares(j) * coef(j); }));
  }
  // As `Responses::answer_size`.
  INLINE T answer_size(const Held<T>& coef) const {
    return greater(scaled_length(coef), T(kNearZero) * y_length);
  }
  INLINE bool has_nan() const { return moments.y_sizes != moments.y_sizes; }

  // From an offset in the tableau's units.
  INLINE Held<T> coefficients(const Held<T>& point) const {
    return [&](int j) {
      return where(point(j) == 0, loc(j), multiply_add(point(j), unit(j), loc(j)));
    };
  }
  INLINE T intercept_of(const Held<T>& coef) const {
    if (!kCentred) return 0;
    const T level =
        total_of<T>([&](int j) { return (moments.shift(j) + moments.mean(j)) * coef(j); });
    return moments.y_shift - level + moments.y_mean;
  }

  // Writes the results of a fit. An unfinished one has `loc`, which the next rung may start from.
  INLINE Status report(const Held<T>& coef, T intercept, bool trusted, int steps,
                       T optimality) const {
    trusted &= ordinary && is_finite(Each(intercept + optimality)).flags;
    if (has(Known(), kTol)) trusted &= optimality <= *data[kTol];
    const Status status = has_nan() ? kInvalidInput : trusted ? kConverged : kUnfinished;
    const T blank = has_nan() ? moments.y_sizes : 0;
    data.put_row(kCoef, 0, [&](int j) { return trusted ? coef(j) : loc(j) + blank; });
    data.put(kIntercept, 0, trusted ? intercept : blank);
    data.put(kOptimality, 0, trusted ? optimality : blank);
    data.put(kStatus, 0, int(status)), data.put(kSteps, 0, trusted ? steps : 0);
    return status;
  }
};

}  // namespace JAXMAP_BUILD
