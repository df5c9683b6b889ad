// A ridge fit, and from the same inverse each coefficient's standard deviation and the terms of the
// evidence.
//
// Those terms are small differences of large sums, so this has one rung, in doubles. What that
// cannot vouch for stays unfinished, for a solver that works from a QR factorisation.
#pragma once
#include "primal.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
struct Posterior : Primal<In, Real> {
  using Base = Primal<In, Real>;
  using Base::design, Base::gradient, Base::inverse, Base::offset, Base::p, Base::penalty,
      Base::responses, Base::shape, Base::side, Base::step;
  using typename Base::One, typename Base::Rough;
  // If rounding may have moved the energy by more than this share, it is found from the rows.
  static constexpr double kEnergyShare = 1e-7;
  static constexpr double kTwoPi = 6.283185307179586;

  Row<Real> stds;
  double rows = 0, log_weights = 0, flats = 0, log_volume = 0;
  Index counted_serial = -1;

  INLINE Posterior(Known shape, Arena& arena) : Base(shape, arena), stds(arena.row<Real>(p)) {}

  INLINE Status solve(const One& one, int slot, int steps, const In* start) {
    const bool refactorised = this->factorise(one);
    const Status status = Base::solve(one, slot, steps, start);
    if (counted_serial != design.serial) count_rows();
    if (refactorised) find_stds(one);

    // The data's term at the coefficients as they were written: its slope, and twice its value.
    const Row<Real> correlations = responses.correlations[slot];
    auto slope = [&](int j) { return gradient(j) + offset(j) * penalty.ridge(j); };
    auto total = [&](auto term) {
      Rough terms = 0;
      for (int j : parts<Real>(p)) terms = terms + term(j);
      return double(sum(terms));
    };
    const double size =
        one.size() + norm<Real>(p, [&](int j) { return offset(j) * design.lengths(j); });
    const double prior_term =
        total([&](int j) { return offset(j) * penalty.ridge(j) * offset(j); });
    double misfit =
        one.target_squares - total([&](int j) { return offset(j) * (correlations(j) + slope(j)); });
    double error = 2 * design.rounding * size * size;
    if (sizeof(In) == 8 || error > kEnergyShare * (misfit + prior_term)) {
      const double length = this->gradient_from_rows(one);
      const double moved = 2 * Digits<Real>::kRoundoff * size;
      misfit = length * length, error = moved * (2 * length + moved);
    }
    for (int j : parts<Real>(p)) side.set(j, gradient(j) * penalty.unit(j));
    // Rounding the coefficients has left something to gain, though seldom enough to count.
    double left_to_gain = 0;
    if (inverse.norm * total([&](int j) { return side(j) * side(j); }) >
        Digits<In>::kRoundoff * (misfit + prior_term)) {
      combine(step, Into::kReplace, side, inverse.matrix, p, p);
      left_to_gain = total([&](int j) { return side(j) * step(j); });
    }
    const double drift = this->rounding * inverse.norm, noise = penalty.noise;
    const double energy = greater(misfit + prior_term - left_to_gain, 0.0) / noise / noise;
    error = (error + drift * left_to_gain) / noise / noise;

    for (int j : parts<Real>(p)) {
      store(one.data[kStd] + j, stds(j), p - j);
      store(one.data[kSlope] + j, slope(j) * (1 / noise) * (1 / noise), p - j);
    }
    const double log_normaliser =
        rows ? (log_volume + log_weights - (rows - flats) * logarithm(kTwoPi * noise * noise)) / 2
             : 0;
    // In the order of `_posterior/tasks.py`.
    In* const sums = one.data[kSums];
    write_in_two(sums, one.shift, one.rest), write_in_two(sums + 2, misfit / noise / noise, 0);
    const double levels =
        design.total * one.shift * one.shift +
        design.total * total([&](int j) { return uncentred(one, j) * uncentred(one, j); });
    const double terms[] = {log_normaliser, energy, error,
                            rows - flats,   rows,   square_root(size * size + levels)};
    for (int k = 0; k < 6; ++k) write(sums + 4 + k, In(terms[k]));
    const bool trusted = drift <= kPromisedError<In> && is_finite(In(misfit / noise / noise)) &&
                         is_finite(log_normaliser) && (energy == 0 || In(energy * 1e-6) > 0);
    if (status != kConverged || trusted) return status;
    write<int>(one.data.integer(kStatus), kUnfinished);
    return kUnfinished;
  }

 private:
  // What the columns' means add to each row's fit.
  INLINE Rough uncentred(const One& one, int j) const {
    return design.shift(j) * (offset(j) + one.data.template parameter<Real>(shape, kLoc, j));
  }

  INLINE void write_in_two(In* place, double large, double small) const {
    const double rounded = first_lane(rounded_to<In>(Rough(large)));
    write(place, In(rounded)), write(place + 1, In((large - rounded) + small));
  }

  OUTLINE void count_rows() {
    counted_serial = design.serial, rows = shape.n, log_weights = 0;
    if (!has(shape, kWeights)) return;
    LogOfProduct product;
    for (Index i = 0; i < shape.n; ++i) {
      const double weight = design.weights[i];
      rows -= weight == 0;
      product.multiply(weight == 0 ? 1 : weight);
    }
    log_weights = product.value();
  }

  // A flat coefficient, as the intercept is, is integrated at density 1 if any row has seen it.
  OUTLINE void find_stds(const One& one) {
    LogOfProduct volume;
    flats = shape.fit_intercept && design.anchor >= 0;
    if (flats) volume.multiply(1 / design.total);
    for (int j = 0; j < p; ++j) {
      const double scale =
          one.data[kGaussianScale][shape.per_feature >> kGaussianScale & 1 ? j : 0];
      const double unit = penalty.unit[j];
      if (unit == 0) {
        stds.put(j, scale);
        continue;
      }
      stds.put(j, penalty.noise * unit * square_root(inverse.matrix[j][j]));
      flats += !is_finite(scale);
      volume.multiply((is_finite(scale) ? penalty.ridge[j] : 1) * unit * unit / inverse.pivots[j]);
    }
    log_volume = volume.value();
  }

  // Takes a logarithm only when the product nears the end of its range.
  struct LogOfProduct {
    double logs = 0, product = 1;
    INLINE void multiply(double factor) {
      const double next = product * factor;
      if (next > 1e-200 && next < 1e200)
        product = next;
      else
        logs += logarithm(product), product = factor;
    }
    INLINE double value() const { return logs + logarithm(product); }
  };
};

template <class In, class Real>
using PosteriorRung = PanelRung<In, Real, Posterior>;

}  // namespace JAXMAP_BUILD
