// A Gaussian prior and more columns than rows, with no p × p matrix.
//
// With D for the inverse of the ridge, the residual solves K r = target, K = Z D Zᵀ + I, and then
// offset = D Zᵀ r. Columns F whose prior is flat, or nearly, would swamp K. They keep their own
// unknowns instead:
//
//     [ K   F      ] [ r      ]   [ target ]
//     [ Fᵀ  −ridge ] [ offset ] = [ 0      ]
#pragma once
#include "gaussian.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
struct Dual : Gaussian<In, Real> {
  using Base = Gaussian<In, Real>;
  using Base::design, Base::offset, Base::p, Base::penalty, Base::responses, Base::shape;
  using typename Base::One, typename Base::Rough;
  // A column is nearly flat when the data outweigh its prior by this factor. If more than n are,
  // none swamps the rest, and the bar is raised by the same factor.
  static constexpr double kNearlyFlat = 1e4;

  const int n, corner;  // F's unknowns start at `corner`, on a whole part
  int flats = 0;
  int* flat_columns;
  Row<Plain<Real>> prior_std;  // √D, and 0 in F
  Matrix<Real> whitened;       // √D Zᵀ
  Matrix<Real> system;
  Inverse<Real> inverse;
  Row<Plain<Real>> unit, signs;  // of the system's rows
  Row<Real> side, solution, misfit, correction, residual;
  double leverage = 0;  // takes an error in the solution to the columns' units
  bool too_flat = false;
  const double rounding;

  static INLINE bool suits(Known) { return true; }

  INLINE Dual(Known shape, Arena& arena)
      : Base(shape, arena),
        n(shape.n),
        corner(arena.padded(n)),
        flat_columns(arena.take<int>(n)),
        prior_std(arena.row<Plain<Real>>(p)),
        whitened(arena.matrix<Real>(p, n)),
        system(arena.matrix<Real>(corner + n, corner + n)),
        inverse(arena, corner + n, has(shape, kGain) ? n : 0),
        unit(arena.row<Plain<Real>>(corner + n)),
        signs(arena.row<Plain<Real>>(corner + n)),
        side(arena.row<Real>(corner + n)),
        solution(arena.row<Real>(corner + n)),
        misfit(arena.row<Real>(corner + n)),
        correction(arena.row<Real>(corner + n)),
        residual(arena.row<Real>(n)),
        rounding(product_error<Real>(p) + sweep_error<Real>(4 * n)) {}

  INLINE void read(One* panel, int size) { responses.read(panel, size, design.rows, false); }

  OUTLINE Status solve(const One& one, int slot, int steps, const In*) {
    if (penalty.adopt(one.data)) factorise();
    if (!one.valid || !penalty.valid) return one.data.refuse(shape), kInvalidInput;
    side.fill(size(), 0);
    for (int i : parts<Real>(n)) side.set(i, responses.targets[slot](i) * unit(i));
    // One step of refinement removes the error of the explicit inverse, and measures it.
    combine(solution, Into::kReplace, side, inverse.matrix, size(), size());
    combine(misfit, Into::kReplace, solution, system, size(), size());
    for (int i : parts<Real>(size())) misfit.set(i, side(i) - misfit(i));
    combine(correction, Into::kReplace, misfit, inverse.matrix, size(), size());
    for (int i : parts<Real>(size())) solution.set(i, solution(i) + correction(i));

    // Without F, the whitened offset grows an error in K only by the root of the trace of K⁻¹.
    const double drift = rounding * inverse.norm;
    const double growth = flats ? inverse.norm : square_root(inverse.norm * square_root(double(n)));
    const double cancelled = one.loc_length * norm<Real>(n, unit) / square_root(double(n));
    const double error =
        leverage * (rounding * growth * (norm<Real>(size(), solution) + cancelled) +
                    drift * product_loss(inverse.norm) * norm<Real>(size(), correction));
    recover_offset();
    bool trusted = drift < kLargestDrift && !inverse.singular && !too_flat;
    if (has(shape, kGain))
      this->write_root(one, inverse, n, trusted && !flats && one.usable && penalty.usable,
                       [&](int i) { return unit(i); });
    trusted &= error <= this->allowed_error(one);
    trusted &= !(flats && is_blurred() && responses.cancels(offset, one.size()));
    trusted &= responses.answer(one, offset);
    this->gradient_from_rows(one);
    return this->verdict(one, trusted, steps + 1, this->optimality(one));
  }

 private:
  INLINE int size() const { return flats ? corner + flats : n; }

  OUTLINE bool is_blurred() const {
    return design.is_blurred([&](auto use) {
      for (int k = corner; k < corner + flats; ++k)
        use(flat_columns[k - corner], -rough(inverse.matrix[k][k]) * unit[k] * unit[k]);
    });
  }

  INLINE void choose_flat_columns() {
    auto exceeds = [&](int j, Plain<Real> bar) {
      return (penalty.unit(j) != 0) & (rough(design.squares(j)) > bar * penalty.ridge(j));
    };
    auto count_over = [&](Plain<Real> bar) {
      Rough count = 0;
      for (int j : parts<Real>(p)) count = count + where(exceeds(j, bar), Rough(1), 0);
      return int(sum(count));
    };
    Plain<Real> bar = kNearlyFlat;
    int count;
    while ((count = count_over(bar)) > n && bar < Digits<Real>::kRange) bar *= kNearlyFlat;
    too_flat = count > n;
    for (int j : parts<Real>(p)) {
      const auto absent = exceeds(j, bar) | (penalty.unit(j) == 0);
      prior_std.set(j, where(absent, 0, 1 / square_root(penalty.ridge(j))));
    }
    flats = 0;
    for (int j = 0; j < p && flats < lesser(count, n); ++j)
      if (prior_std[j] == 0 && penalty.unit[j] != 0) write(flat_columns + flats++, j);
  }

  OUTLINE void factorise() {
    choose_flat_columns();
    Rough longest = 0;
    for (int j : parts<Real>(p)) longest = maximum(longest, prior_std(j) * design.lengths(j));
    leverage = largest(longest);
    for (int j = 0; j < p; ++j)
      for (int i : parts<Real>(n))
        whitened[j].set(i, design.rows.column(j, i, n) * Rough(prior_std[j]));
    for (int i = 0; flats && i < size(); ++i) system[i].fill(size(), 0);
    multiply(system, Into::kReplace, transposed(whitened), whitened, n, p, n, true);
    mirror(system, n);

    // Centring leaves K weak along √W. The target has no part there, so anything may be added.
    Real lift = 0;
    if (shape.fit_intercept) {
      const double length = norm<Real>(p, [&](int j) { return prior_std(j) * design.lengths(j); });
      lift = Plain<Real>(length * length / n / rough(design.total));
    }
    unit.fill(size(), 0), signs.fill(size(), 0);
    for (int k = 0; k < n; ++k) {
      const Part<Real> share = lift * design.roots[k];
      for (int i : parts<Real>(n)) {
        const Rough identity = where(indices<Real>(i) == Plain<Real>(k), Rough(1), 0);
        system[k].set(i, system[k](i) + share * design.roots(i) + identity);
      }
      const double diagonal = rough(system[k][k]);
      penalty.usable &= diagonal < Digits<Real>::kRange;
      unit.put(k, 1 / square_root(diagonal)), signs.put(k, 1);
    }
    for (int k = 0; k < flats; ++k) add_flat_column(corner + k, flat_columns[k]);
    for (int k = 0; k < size(); ++k)
      for (int i : parts<Real>(size())) {
        system[k].set(i, system[k](i) * unit(i) * Rough(unit[k]));
        inverse.matrix[k].set(i, system[k](i));
      }
    inverse.sweep(size(), signs, rounding);
  }

  INLINE void add_flat_column(int place, int j) {
    for (int i : parts<Real>(n)) system[place].set(i, design.rows.column(j, i, n));
    for (int i = 0; i < n; ++i) system[i].put(place, design.rows[i][j]);
    system[place].put(place, -penalty.ridge[j]);
    const double length = norm<Real>(n, [&](int i) { return system[place](i) * unit(i); });
    const double own_unit = 1 / square_root(length * length + penalty.ridge[j]);
    unit.put(place, own_unit), signs.put(place, -1);
    leverage = greater(leverage, own_unit * design.lengths[j]);
  }

  INLINE void recover_offset() {
    for (int i : parts<Real>(n)) residual.set(i, solution(i) * unit(i));
    combine(offset, Into::kReplace, residual, design.rows, n, p);
    for (int j : parts<Real>(p)) offset.set(j, offset(j) * prior_std(j) * prior_std(j));
    for (int k = 0; k < flats; ++k)
      offset.put(flat_columns[k], solution[corner + k] * unit[corner + k]);
  }
};

template <class In, class Real>
using DualRung = PanelRung<In, Real, Dual>;

}  // namespace JAXMAP_BUILD
