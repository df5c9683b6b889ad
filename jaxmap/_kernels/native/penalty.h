// The noise and the prior's scales or precision, in the units of the design.
#pragma once
#include "design.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
struct Penalty : Shaped {
  using Rough = RoughPart<Real>;

  const Design<In, Real>& design;
  Row<Plain<Real>> ridge;  // σ² over the Gaussian factor's variance
  Row<Plain<Real>> slope;  // σ over the Laplace factor's scale: `noise` times this is the penalty
  // Makes the diagonal of ZᵀZ + ridge 1. It is 0 for a coefficient that stays at `loc`, because it
  // is pinned or because neither the data nor a Gaussian factor say anything of it.
  Row<Plain<Real>> unit;
  Matrix<Real> couplings;  // minus σ² times a precision, off its diagonal, which is in `ridge`
  Plain<Real> noise = 1;
  double share = 0;  // the most that a precision has of any diagonal entry
  bool valid = true, usable = true;
  const In *known_noise = nullptr, *known_gaussian = nullptr, *known_laplace = nullptr,
           *known_precision = nullptr;
  Index known_serial = -1;

  INLINE Penalty(const Design<In, Real>& design, Arena& arena)
      : Shaped(design.shape),
        design(design),
        ridge(arena.row<Plain<Real>>(shape.p)),
        slope(arena.row<Plain<Real>>(shape.p)),
        unit(arena.row<Plain<Real>>(shape.p)),
        couplings(arena.matrix<Real>(has(shape, kPrecision) ? shape.p : 0, shape.p)) {}

  // Returns whether this dataset's design or penalty differs from the last one's.
  INLINE bool adopt(const Dataset<In>& data) {
    if (known_serial == design.serial && known_noise == data[kNoise] &&
        known_gaussian == data[kGaussianScale] && known_laplace == data[kLaplaceScale] &&
        known_precision == data[kPrecision])
      return false;
    known_serial = design.serial, known_noise = data[kNoise], known_precision = data[kPrecision];
    known_gaussian = data[kGaussianScale], known_laplace = data[kLaplaceScale];
    noise = *known_noise * design.root_gain;
    valid = *known_noise > 0 && is_finite(*known_noise), usable = true;
    for (int j : parts<Real>(shape.p)) {
      auto pinned = indices<Real>(j) >= Plain<Real>(shape.p);
      auto noise_over = [&](Operand operand) -> Rough {
        if (!has(shape, operand)) return 0;
        const Rough scale = data.template parameter<Real>(shape, operand, j);
        valid &= !any(!(scale >= 0));
        pinned = pinned | (scale == 0);
        return noise * design.gain_at(j) / scale;
      };
      const Rough root = noise_over(kGaussianScale), own_slope = noise_over(kLaplaceScale);
      // Against scaled data, a prior this tight moves nothing by an amount that a float can hold.
      if constexpr (kIsTwofold<Real>)
        pinned = pinned | !(maximum(root * root, own_slope) < Digits<Real>::kRange);
      const Rough diagonal = rough(design.squares(j)) + root * root;
      const auto held = pinned | (diagonal == 0);
      if constexpr (!kIsTwofold<Real>) usable &= !any(!(held | in_range(diagonal)));
      ridge.set(j, where(held, 0, root * root));
      slope.set(j, where(has(shape, kTotal) ? pinned : held, 0, own_slope));
      unit.set(j, where(held, 0, 1 / square_root(diagonal)));
      if (has(shape, kTotal)) unit.set(j, where(held & !pinned, -1, unit(j)));
    }
    if (has(shape, kTotal)) free_idle_columns();
    if (has(shape, kPrecision)) adopt_matrix(data);
    return true;
  }

  // Puts minus the gradient of the Gaussian factor's term into `gradient`.
  INLINE void pull(Row<Real> gradient, Row<Real> offset) const {
    for (int j : parts<Real>(p)) gradient.set(j, Part<Real>(0) - offset(j) * ridge(j));
    if (has(shape, kPrecision)) combine(gradient, Into::kAdd, offset, couplings, p, p);
  }

 private:
  OUTLINE void adopt_matrix(const Dataset<In>& data) {
    share = 0;
    const bool in_two = has(shape, kPrecisionLow);
    for (Index i = 0; i < p; ++i) {
      const In* const row = data[kPrecision] + i * p;
      const In* const low = in_two ? data[kPrecisionLow] + i * p : row;
      const Plain<Real> own = kIsTwofold<Real> ? noise * design.gain[i] : noise;
      for (int j : parts<Real>(p)) {
        Rough entries = load<Real>(row + j, p - j);
        if (in_two) entries = entries + load<Real>(low + j, p - j);
        entries = entries * own * (design.gain_at(j) * noise);
        couplings[i].set(j, where(indices<Real>(j) == Plain<Real>(i), 0, Rough(0) - entries));
      }
      const Plain<Real> height = (Plain<Real>(row[i]) + (in_two ? low[i] : 0)) * own * own,
                        diagonal = rough(design.squares[i]) + height;
      usable &= row[i] == 0 || any(in_range(Rough(diagonal)));
      ridge.put(i, height), unit.put(i, diagonal > 0 ? 1 / square_root(diagonal) : 0);
      if (height > 0) share = greater(share, double(height) / diagonal);
    }
  }

  // A column of zeros can still make up a sum, so it moves as the shortest of the others does.
  OUTLINE void free_idle_columns() const {
    Rough longest = 0;
    for (int j : parts<Real>(p)) longest = maximum(longest, unit(j) * design.gain_at(j));
    const Plain<Real> stand_in = largest(longest) > 0 ? largest(longest) : 1;
    for (int j : parts<Real>(p))
      unit.set(j, where(unit(j) < 0, stand_in / design.gain_at(j), unit(j)));
  }
};

}  // namespace JAXMAP_BUILD
