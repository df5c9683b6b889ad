// A ridge fit as the first rung on a GPU. The method and the error bound are those of `primal.h`.
#pragma once
#include "tile_tableau.h"

namespace JAXMAP_BUILD {

template <class T>
struct TiledRidge : Posed<T> {
  using Base = Posed<T>;
  using Base::Base, Base::loc, Base::moments, Base::ridge, Base::tableau, Base::unit;
  using typename Base::Each;
  static constexpr bool kCounts = false;

  Held<T> coef;
  Held<T> pull;  // Zᵀ residual, from the Gram matrix
  T norm, drift, optimality;

  INLINE void solve() {
    factorise([&](int k, const Held<T>& row, T pivot) {
      if (has(Known(), kGain)) this->data.put_row(kDirections, k, direction(k, row, pivot, 1));
    });
    if (has(Known(), kGain)) this->data.put(kGain, 0, norm);
    const bool trusted = substitute();
    this->report(coef, this->intercept_of(coef), trusted, 1, optimality);
  }

 protected:
  INLINE T rounding() const {
    return Base::rounding + moments.growth * sweep_error<T, T>(kColumns);
  }

  template <class Use>
  INLINE void factorise(Use use) {
    tableau.load(unit);
    norm = tableau.invert(T(kSmallestPivot) * rounding(), use), drift = rounding() * norm;
  }

  // Row k of a root of the inverse. Before its sweep, the tableau's row has the regression of
  // column k on those before it.
  INLINE Held<T> direction(int k, const Held<T>& row, T pivot, T size) const {
    const T gain = size / square_root(pivot);
    return [&](int j) {
      const int own = j + lane();
      return own > k ? 0 : (own == k ? 1 : -row(j)) * unit(j) * gain;
    };
  }

  // Returns whether the coefficients are within the promise.
  INLINE bool substitute() {
    const Held<T> point = tableau.inverse_times([&](int j) { return this->side(j) * unit(j); });
    coef = this->coefficients(point);
    const Held<T> explained = moments.times(coef);
    pull = [&](int j) { return moments.correlations(j) - explained(j); };
    Each worst = 0;
    each_part([&](int j) { worst = maximum(worst, magnitude(gradient(j))); });
    optimality = largest(worst) / (this->size() > 0 ? this->size() : 1);
    const T error = solve_error(drift, norm, this->length(point), this->loc_length, this->y_length);
    const T allowed = T(kPromisedError<T>) * this->answer_size(coef);
    const bool has_digits = sizeof(T) == 4 || norm < T(kUnrefinedDouble) * square_root(T(kColumns));
    return drift < T(kLargestDrift) && has_digits && error <= allowed && allowed < Digits<T>::kHuge;
  }

  // Minus the objective's gradient, in the tableau's units.
  INLINE Each gradient(int j) const { return (pull(j) - ridge(j) * (coef(j) - loc(j))) * unit(j); }
};

template <class In, class Real>
using TiledRidgeRung = TiledRidge<Real>;

}  // namespace JAXMAP_BUILD
