// A posterior as the first rung on a GPU, with the results of `posterior.h`, but in the input's own
// floats. Where the Gram matrix loses too much of the residual, a second pass finds it from the
// rows. What that cannot vouch for is left to `posterior.h`.
#pragma once
#include "posterior.h"
#include "tile_ridge.h"

namespace JAXMAP_BUILD {

template <class T>
struct TiledPosterior : TiledRidge<T> {
  using Base = TiledRidge<T>;
  using Base::Base, Base::coef, Base::data, Base::loc, Base::moments, Base::noise, Base::pull,
      Base::ridge, Base::tableau, Base::unit;
  using typename Base::Each;
  static constexpr bool kCounts = true, kSingle = sizeof(T) == 4;
  // The Gram matrix serves if it gives the energy to these shares of itself and of the variance.
  static constexpr T kEnergyShare = kSingle ? 5e-5 : 0, kVarianceShare = 0.04;
  // From the rows, the energy must be within this share.
  static constexpr T kWorstEnergyShare = kSingle ? 1e-3 : 1e-7;
  // No contrast may be off by more than this share of its standard error.
  static constexpr T kContrastShare = kSingle ? 2e-3 : 1e-7;

  INLINE void solve() {
    Held<T> pivots = [](int) { return 1; };
    this->factorise([&](int k, const Held<T>& row, T pivot) {
      pivots = [&](int j) { return j + lane() == k ? Each(pivot) : pivots(j); };
      put_in_two(kTriangleInverse, kTriangleInverseLow, k, this->direction(k, row, pivot, noise));
    });
    measure(pivots);
    bool trusted = this->drift <= T(kPromisedError<T>) && is_finite(Each(log_normaliser)).flags;
    bool faint = false;
    each_part([&](int j) { faint |= is_column(j) && !in_range(moments.squares(j)).flags; });
    trusted &= !any(Mask<T>{faint});
    if (has(Known(), kStd)) write_factorisation();
    T intercept = 0;
    if constexpr (kHasY) trusted &= write_estimate(intercept);
    if (has(Known(), kTriangleRoot)) trusted &= write_root();
    // The next rung writes zeros for an invalid dataset's factorisation, which others must not see.
    if (kHasY && !this->has_nan()) {
      this->report(coef, intercept, trusted, 1, this->optimality);
    } else {
      data.put(kStatus, 0, int(trusted && this->ordinary ? kConverged : kUnfinished));
      data.put(kSteps, 0, 0);
    }
  }

 private:
  T flats, log_normaliser;

  template <class Function>
  INLINE void put_in_two(Operand high, Operand low, int k, Function part) const {
    if (!has(Known(), high)) return;
    data.put_row(high, k, part), data.put_row(low, k, [](int) { return 0; });
  }

  // As `Posterior::measure`.
  INLINE void measure(const Held<T>& pivots) {
    const Held<T> scale = data.parameter(kGaussianScale);
    flats = kCentred + total_of<T>([&](int j) { return T(!is_finite(scale(j)).flags); });
    const T logs = total_of<T>([&](int j) {
      // A share of the diagonal, whose root does not underflow.
      const T share = (is_finite(scale(j)).flags ? noise / scale(j).value : 1) * unit(j).value;
      return unit(j).value == 0 ? 0 : 2 * logarithm(share) - logarithm(pivots(j).value);
    });
    const T volume = logs - (kCentred ? logarithm(moments.weight) : 0);
    const T log_noise = logarithm(T(kTwoPi)) + 2 * logarithm(noise);
    log_normaliser = (volume + moments.log_weights - (moments.present - flats) * log_noise) / 2;
    // Floats' rounding of those terms, which may cancel.
    const T terms = magnitude(volume) + magnitude(moments.log_weights) +
                    moments.present * (magnitude(log_noise) + 2);
    normaliser_error = 4 * Base::kRoundoff * terms + this->drift;
    this->ordinary &= moments.present > 0;
  }
  T normaliser_error;

  INLINE void write_factorisation() const {
    data.put_row(kStd, 0,
                 [&](int j) { return noise * unit(j) * square_root(-tableau.diagonal(j)); });
    const T totals[] = {log_normaliser,  noise, moments.weight,      0,
                        moments.present, 0,     moments.log_weights, 0};
    UNROLL
    for (int k = 0; k < 8; ++k) data.put(kTotals, k, totals[k]);
    if (!has(Known(), kMeanRow)) return;
    const Held<T> near = [&](int j) { return moments.shift(j) + moments.mean(j); };
    data.put_row(kMeanRow, 0, near);
    data.put_row(kMeanRow, 1,
                 [&](int j) { return (moments.shift(j) - near(j)) + moments.mean(j); });
  }

  // Cholesky's triangle of the Gram matrix alone. Returns whether that is well enough conditioned.
  INLINE bool write_root() {
    tableau.load([&](int j) { return is_column(j) ? 1 / square_root(moments.squares(j)) : 0; });
    const T smallest = T(kSmallestPivot) * this->rounding();
    const T norm = tableau.invert(smallest, [&](int k, const Held<T>& row, T pivot) {
      const T gain = 1 / square_root(pivot);
      put_in_two(kTriangleRoot, kTriangleRootLow, k, [&](int j) {
        const int own = j + lane();
        return own < k ? 0 : (own == k ? pivot : row(j)) * square_root(moments.squares(j)) * gain;
      });
    });
    return this->rounding() * norm <= T(kPromisedError<T>);
  }

  struct Residual {
    Held<T> pull;
    T squares, level;
  };

  INLINE Residual from_rows() const {
    Rows<T>& rows = moments.rows;
    const T level = moments.y_mean - total_of<T>([&](int j) { return moments.mean(j) * coef(j); });
    Residual whole = {[](int) { return 0; }, 0, 0};
    rows.begin();
    NO_UNROLL
    for (int start = 0; start < rows.n; start += kBlock) {
      Residual block = {[](int) { return 0; }, 0, 0};
      NO_UNROLL
      for (int first = start; first < lesser(start + kBlock, rows.n); first += kSlab) {
        rows.advance(first), rows.pad(moments.shift, 0);
        UNROLL
        for (int i = 0; i < kSlab; ++i) {
          const Held<T> z = [&](int j) { return is_column(j) ? moments.shifted(i, j) : 0; };
          const T fitted = total_of<T>([&](int j) { return z(j) * coef(j); }), w = rows.weight(i);
          const T residual =
              w == 0 || i >= rows.count ? 0 : (rows.y(i) - moments.y_shift) - level - fitted;
          block.pull = [&](int j) { return multiply_add(z(j), w * residual, block.pull(j)); };
          block.squares = native::multiply_add(w * residual, residual, block.squares);
          block.level += w * residual;
        }
      }
      whole = {[&](int j) { return whole.pull(j) + block.pull(j); }, whole.squares + block.squares,
               whole.level + block.level};
    }
    if (!kCentred) return {whole.pull, whole.squares, 0};
    const T mean = whole.level / moments.weight;
    return {[&](int j) { return whole.pull(j) - moments.mean(j) * whole.level; },
            whole.squares - mean * whole.level, mean};
  }

  // As `Posterior::refine` and `write_sums`. Returns whether all is within the promise.
  INLINE bool write_estimate(T& intercept) {
    bool trusted = this->substitute();
    const Held<T> offset = [&](int j) { return coef(j) - loc(j); };
    const T size = this->size() + this->scaled_length(offset);
    const T prior_term = total_of<T>([&](int j) { return offset(j) * ridge(j) * offset(j); });
    T misfit = moments.y_squares -
               total_of<T>([&](int j) { return coef(j) * (moments.correlations(j) + pull(j)); });
    const auto variance = [&] {
      const T freedom = greater<T>(moments.present - flats, 1);
      return Known::learns_noise ? (misfit + prior_term) / freedom : noise * noise;
    };
    // The second is how far the mean may have moved, in the Hessian's norm.
    T error = 2 * this->rounding() * size * size, level = 0;
    T moved = this->rounding() * square_root(this->norm) * size;
    const auto resolves = [&] {
      return moved * moved <= kContrastShare * kContrastShare * variance();
    };
    const bool enough = resolves() && error <= kEnergyShare * (misfit + prior_term) &&
                        error <= kVarianceShare * variance();
    if (some_team(!enough && trusted)) {
      const Residual residual = from_rows();
      if (!enough) {
        pull = residual.pull, misfit = residual.squares, level = residual.level;
        const T length = square_root(misfit), lost = 2 * Base::kRoundoff * moments.growth * size;
        error = lost * (2 * length + lost) + this->rounding() * misfit;
        moved = lost + this->drift * moved + this->rounding() * square_root(this->norm) * length;
      }
    }

    // One more Newton step finds what rounding took off the coefficients.
    const Held<T> gradient = [&](int j) { return this->gradient(j); };
    const Held<T> step = tableau.inverse_times(gradient);
    const T left_to_gain = total_of<T>([&](int j) { return gradient(j) * step(j); });
    const T energy = greater<T>(misfit + prior_term - left_to_gain, 0);
    const T per_variance = 1 / noise / noise;
    const Held<T> remainder = [&](int j) { return step(j) * unit(j); };
    const Held<T> slope = [&](int j) {
      return where(unit(j) == 0, pull(j), (offset(j) + remainder(j)) * ridge(j));
    };
    error += this->drift * left_to_gain;
    trusted &= resolves() && error <= kWorstEnergyShare * greater(energy, variance());
    error += 2 * normaliser_error * variance();
    misfit -= total_of<T>([&](int j) { return remainder(j) * (pull(j) + slope(j)); });
    const Held<T> refined = [&](int j) { return coef(j) + remainder(j); };
    data.put_row(kRemainder, 0, [&](int j) { return (coef(j) - refined(j)) + remainder(j); });
    data.put_row(kSlope, 0, [&](int j) { return slope(j) * per_variance; });
    coef = refined, intercept = this->intercept_of(coef) + level;

    const T y_mean = moments.y_mean + level, near = moments.y_shift + y_mean;
    const T levels = near * near + total_of<T>([&](int j) {
                       return moments.shift(j) * coef(j) * moments.shift(j) * coef(j);
                     });
    const T whole_size = square_root(size * size + (kCentred ? moments.weight * levels : 0));
    const T sums[] = {near,
                      (moments.y_shift - near) + y_mean,
                      misfit * per_variance,
                      0,
                      log_normaliser,
                      energy * per_variance,
                      error * per_variance,
                      moments.present - flats,
                      moments.present,
                      whole_size};
    UNROLL
    for (int k = 0; k < 10; ++k) data.put(kSums, k, sums[k]);
    return trusted && in_range(Each(per_variance)).flags &&
           is_finite(Each(sums[5] + sums[6] + whole_size)).flags &&
           (energy == 0 || sums[5] > 1 / Digits<T>::kRange);
  }
};

template <class In, class Real>
using TiledPosteriorRung = TiledPosterior<Real>;

}  // namespace JAXMAP_BUILD
