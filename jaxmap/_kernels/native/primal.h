// A Gaussian prior and no more columns than rows: offset = A⁻¹ Zᵀ target, with A = ZᵀZ + ridge.
//
// With A scaled to unit diagonal, rounding puts an error of `rounding` in each entry of A and, in
// proportion to ‖y‖, of Zᵀ target. The inverse multiplies those by its norm, which bounds the
// error.
#pragma once
#include "gaussian.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
struct Primal : Gaussian<In, Real> {
  using Base = Gaussian<In, Real>;
  using Base::design, Base::gradient, Base::offset, Base::p, Base::penalty, Base::responses,
      Base::shape;
  using typename Base::One, typename Base::Rough;
  static constexpr int kMostRefinements = 3;

  Inverse<Real> inverse;
  Row<Real> side, step;
  Matrix<Real> projection;  // Z A⁻¹
  const double rounding;
  bool blurred = false;  // whether only the rounding of X parts some columns

  // What floats could not do with the datasets interleaved, they will hardly do one at a time.
  static INLINE bool suits(Known shape) { return sizeof(Real) > 4 || !shape.interleaved; }

  INLINE Primal(Known shape, Arena& arena)
      : Base(shape, arena),
        inverse(arena, p, has(shape, kGain) ? p : 0),
        side(arena.row<Real>(p)),
        step(arena.row<Real>(p)),
        projection(arena.matrix<Real>(shape.projects ? shape.n : 0, p)),
        rounding(design.rounding + sweep_error<Real>(p)) {}

  INLINE void read(One* panel, int size) {
    if (shape.projects) factorise(panel[0]);
    if (is_hopeless()) return;
    responses.read(panel, size, shape.projects ? projection : design.rows);
  }

  INLINE Status solve(const One& one, int slot, int steps, const In*) {
    factorise(one);
    if (is_hopeless()) return one.data.report(kUnfinished, steps, 0), kUnfinished;
    if (!one.valid || !penalty.valid) return one.data.refuse(shape), kInvalidInput;
    const Row<Real> correlations = responses.correlations[slot];
    double length;  // of the offset, in A's units
    if (shape.projects) {
      for (int j : parts<Real>(p)) offset.set(j, correlations(j));
      length = norm<Real>(p, [&](int j) {
        return where(penalty.unit(j) == 0, 0, rough(offset(j)) / penalty.unit(j));
      });
    } else {
      length = apply_inverse<Into::kReplace>(correlations);
    }
    ++steps;

    const double drift = rounding * inverse.norm;
    const bool sound = drift < kLargestDrift && !inverse.singular;
    double error = solve_error(drift, inverse.norm, length, one.loc_length, one.y_length);
    double allowed = this->allowed_error(one);
    // Beside a Gram matrix that serves one response, a pass over the rows costs little.
    const bool spare =
        sizeof(In) == 8 && !kIsTwofold<Real> &&
        (shape.panel == 1 || inverse.norm > kUnrefinedDouble * square_root(double(p)));
    const int most = defers() ? 0 : kMostRefinements;
    for (int k = 0; k < most && sound && (error > allowed || (spare && !k)); ++k, ++steps) {
      const double residual_length = this->gradient_from_rows(one);
      // The gradient's own rounding passes for signal, so the step does not show it.
      const double unseen =
          2 * Digits<Real>::kRoundoff *
          (inverse.norm * residual_length + square_root(inverse.norm) * (length + one.size()));
      error = 2 * apply_inverse<Into::kAdd>(gradient) + unseen;
      allowed = this->allowed_error(one);
      if (unseen > allowed) break;
    }
    if (has(shape, kPrecision)) {
      // No rung restores these digits, so even the last leaves them to the solver in JAX.
      // Rounding moves each entry, while inverting a covariance only scales the prior's term.
      const double gain = penalty.share * inverse.norm, inverted = *one.data[kPrecisionError];
      const double rounded =
          2 * Digits<Plain<Real>>::kRoundoff + 2 * Digits<In>::kRoundoff * Digits<In>::kRoundoff;
      const double lost = (rounded * gain + inverted * square_root(gain)) * length;
      error += lost;
      if (!(lost <= kPromisedError<In> * responses.answer_size(one, offset))) allowed = -1;
    }
    if (has(shape, kGain))
      this->write_root(one, inverse, p, sound && one.usable && penalty.usable, [&](int j) {
        return penalty.unit(j) * design.gain_at(j) * Rough(design.root_gain);
      });
    if (blurred && responses.cancels(offset, one.size())) allowed = -1;
    const bool finite = responses.answer(one, offset);
    return this->verdict(one, sound && finite && error <= allowed, steps,
                         optimality(one, correlations, length));
  }

 protected:
  // Returns whether the last dataset's factorisation would not serve.
  INLINE bool factorise(const One& one) {
    if (!penalty.adopt(one.data)) return false;
    for (int j : parts<Real>(p)) {
      const Rough unit = penalty.unit(j), ridge = penalty.ridge(j), columns = indices<Real>(j);
      for (int i = 0; i < p; ++i) {
        Part<Real> entry = design.gram[i](j) + where(columns == Plain<Real>(i), ridge, 0);
        if (has(shape, kPrecision)) entry = entry - penalty.couplings[i](j);
        inverse.matrix[i].set(j, entry * unit * Rough(penalty.unit[i]));
      }
    }
    inverse.sweep(p, penalty.unit, rounding);
    blurred = design.is_blurred([&](auto use) {
      for (int j = 0; j < p; ++j)
        use(j, rough(inverse.matrix[j][j]) * penalty.unit[j] * penalty.unit[j]);
    });
    if (shape.projects) project();
    return true;
  }

 private:
  // Where a panel's responses are one product, doubles cost less than refining each in floats.
  INLINE bool defers() const { return sizeof(Real) == 4 && shape.projects && shape.panel > 1; }
  INLINE bool is_hopeless() const {
    return defers() && rounding * inverse.norm * product_loss(inverse.norm) > kPromisedError<In>;
  }

  // Puts A⁻¹ vector into `offset`, and returns its length in A's units.
  template <Into kInto>
  INLINE double apply_inverse(Row<Real> vector) {
    for (int j : parts<Real>(p)) side.set(j, vector(j) * penalty.unit(j));
    combine(step, Into::kReplace, side, inverse.matrix, p, p);
    for (int j : parts<Real>(p)) {
      const Part<Real> change = step(j) * penalty.unit(j);
      offset.set(j, kInto == Into::kAdd ? offset(j) + change : change);
    }
    return norm<Real>(p, step);
  }

  OUTLINE void project() {
    auto scale_inverse = [&](auto by) {
      for (int i = 0; i < p; ++i)
        for (int j : parts<Real>(p))
          inverse.matrix[i].set(
              j, inverse.matrix[i](j) * by(penalty.unit(j)) * by(Rough(penalty.unit[i])));
    };
    scale_inverse([](Rough unit) { return unit; });
    multiply(projection, Into::kReplace, as_is(design.rows), inverse.matrix, shape.n, p, p);
    scale_inverse([](Rough unit) { return where(unit == 0, 0, 1 / unit); });
  }

  INLINE double optimality(const One& one, Row<Real> correlations, double length) {
    if (shape.projects) {
      // Measuring it would take a second product, so it is bounded unless a `tol` asks for more.
      const double bound =
          rounding * inverse.norm * (1 + length / (one.size() > 0 ? one.size() : 1));
      if (!has(shape, kTol)) return bound;
      this->gradient_from_rows(one);
    } else {
      penalty.pull(gradient, offset);
      combine(step, Into::kReplace, offset, design.gram, p, p);
      for (int j : parts<Real>(p)) gradient.set(j, gradient(j) + (correlations(j) - step(j)));
    }
    return Base::optimality(one);
  }
};

template <class In, class Real>
using PrimalRung = PanelRung<In, Real, Primal>;

}  // namespace JAXMAP_BUILD
