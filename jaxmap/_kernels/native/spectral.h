// Many strengths of one Gaussian prior on one design: an eigendecomposition makes each a division.
//
// With S for the part of the scale that differs among features, and S ZᵀZ S = Qᵀ Λ Q, the offset is
// S Qᵀ (Λ + α)⁻¹ Q S Zᵀ target. What this cannot vouch for is left to `primal.h`.
#pragma once
#include "eigen.h"
#include "gaussian.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
struct Spectral : Gaussian<In, Real> {
  using Base = Gaussian<In, Real>;
  using Base::design, Base::offset, Base::p, Base::responses, Base::shape;
  using typename Base::One, typename Base::Rough;

  Eigen eigen;
  Matrix<Real> forward, backward, projection, offsets;  // S Qᵀ, Q S, Z S Qᵀ, and a panel's answers
  Row<Real> values;
  double longest = 0;  // the largest diagonal entry of S ZᵀZ S
  double drifts[kLargestPanel], lengths[kLargestPanel];
  Index known_serial = -1;
  bool decomposed = false;
  const double rounding;

  static INLINE bool suits(Known shape) { return shape.diagonalises; }

  INLINE Spectral(Known shape, Arena& arena)
      : Base(shape, arena),
        eigen(arena, p),
        forward(arena.matrix<Real>(p, p)),
        backward(arena.matrix<Real>(p, p)),
        projection(arena.matrix<Real>(shape.n, p)),
        offsets(arena.matrix<Real>(shape.panel, p)),
        values(arena.row<Real>(p)),
        rounding(design.rounding + sweep_error<Real>(p) + sweep_error<double>(16 * p)) {}

  INLINE void read(One* panel, int size) {
    if (known_serial != design.serial) diagonalise(panel[0].data);
    responses.read(panel, size, projection);
    for (int slot = 0; slot < size; ++slot) divide(panel[slot].data, slot);
    multiply(offsets, Into::kReplace, as_is(responses.correlations), backward, size, p, p);
  }

  INLINE Status solve(const One& one, int slot, int steps, const In*) {
    if (!one.valid) return one.data.refuse(shape), kInvalidInput;
    for (int j : parts<Real>(p)) offset.set(j, offsets[slot](j));
    const double drift = drifts[slot], size = one.size() > 0 ? one.size() : 1;
    const double error = drift * (lengths[slot] + one.loc_length + kNearZero * one.y_length);
    bool trusted = decomposed && drift < kLargestDrift && error <= this->allowed_error(one);
    if (sizeof(In) == 8) trusted &= drift < rounding * kUnrefinedDouble * square_root(double(p));
    trusted &= responses.answer(one, offset);
    return this->verdict(one, trusted, steps + trusted, drift * (1 + lengths[slot] / size));
  }

 private:
  INLINE bool has_shape() const { return shape.per_feature >> kGaussianScale & 1; }

  OUTLINE void diagonalise(const Dataset<In>& data) {
    known_serial = design.serial, decomposed = design.usable, longest = 0;
    // An eigenvector's rounding must not move a coefficient that the data never saw.
    auto prior_scale = [&](int j) -> double {
      return design.squares[j] == 0 ? 0 : has_shape() ? data[kGaussianScale][j] : 1;
    };
    for (int j = 0; j < p; ++j) {
      decomposed &= !has_shape() || data[kGaussianScale][j] >= 0;
      longest = greater(prior_scale(j) * design.squares[j] * prior_scale(j), longest);
    }
    decomposed &= !any(!in_range(Rough(longest)));
    for (int i = 0; decomposed && i < p; ++i) {
      eigen.matrix[i].fill(p, 0);
      for (int j = 0; j < p; ++j)
        eigen.matrix[i].put(j, prior_scale(i) * design.gram[i][j] * prior_scale(j) / longest);
    }
    decomposed = decomposed && eigen.decompose();
    values.fill(p, 0);
    for (int k = 0; k < p; ++k) forward[k].fill(p, 0), backward[k].fill(p, 0);
    for (int k = 0; decomposed && k < p; ++k) {
      values.put(k, eigen.values[k] * longest);
      for (int j = 0; j < p; ++j) {
        const Real entry = eigen.vectors[k][j] * prior_scale(j);
        forward[j].put(k, entry), backward[k].put(j, entry);
      }
    }
    multiply(projection, Into::kReplace, as_is(design.rows), forward, shape.n, p, p);
  }

  // Divides by Λ + α. Rounding is relative to the longest column, which also converts the units.
  INLINE void divide(const Dataset<In>& data, int slot) {
    const In noise = *data[kNoise], scale = has_shape() ? 1 : *data[kGaussianScale];
    const Real strength = noise / scale * (noise / scale), whole = longest + strength;
    const Real unit = square_root(longest);
    const Row<Real> coordinates = responses.correlations[slot];
    Rough inverse_squares = 0, squares = 0;
    for (int j : parts<Real>(p)) {
      const Rough inverse = where(indices<Real>(j) < p, 1 / maximum(values(j) + strength, 0), 0);
      const Rough value = coordinates(j) * inverse;
      coordinates.set(j, value);
      inverse_squares = multiply_add(inverse * whole, inverse * whole, inverse_squares);
      squares = multiply_add(value * unit, value * unit, squares);
    }
    const bool ordinary = noise > 0 && scale > 0 && whole < Digits<Real>::kRange;
    drifts[slot] = ordinary ? rounding * square_root(double(sum(inverse_squares))) : 1;
    lengths[slot] = square_root(double(sum(squares)));
  }
};

template <class In, class Real>
using SpectralRung = PanelRung<In, Real, Spectral>;

}  // namespace JAXMAP_BUILD
