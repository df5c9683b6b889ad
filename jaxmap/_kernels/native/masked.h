// The design of a shared X with some rows left out, found by taking those rows off the Gram matrix
// of all. That is far less work than summing the others, and doubles have digits to spare for it
// when the input is in floats.
#pragma once
#include "design.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
struct Masked : Shaped {
  using Rough = RoughPart<Real>;

  const bool possible;
  const In* X = nullptr;
  Matrix<Real> rows, gram;  // of all the rows, less `origin`
  Row<Real> origin, sums;
  double growth = 1;  // how many times the usual rounding the last design has

  INLINE Masked(Known shape, Arena& arena)
      : Shaped(shape),
        possible(kWideTiles && sizeof(In) < sizeof(Real) && has(shape, kWeights) &&
                 shape.slab == shape.n && shape.panel == 1),
        rows(arena.matrix<Real>(possible ? shape.n : 0, p)),
        gram(arena.matrix<Real>(possible ? p : 0, p)),
        origin(arena.row<Real>(p)),
        sums(arena.row<Real>(p)) {}

  // Does what `design.adopt` would, but stages no rows. Returns false, leaving the design to be
  // adopted, unless the weights are 0 or 1 and few enough are 0.
  OUTLINE bool downdate(Design<In, Real>& design, const Dataset<In>& data) {
    const int n = shape.n, most_absent = n * 2 / 3 - 1;
    if (X != data[kX]) adopt(data[kX]);
    int absent = 0;
    for (int i : parts<Real>(n)) {
      const Rough weight = load<Real>(data[kWeights] + i, n - i);
      if (any((weight != 0) & (weight != 1))) return false;
      design.roots.set(i, weight);
      for (unsigned gaps = bits((weight == 0) & (indices<Real>(i) < n)); gaps; gaps &= gaps - 1) {
        if (absent >= most_absent) return false;
        for (int j : parts<Real>(p)) design.rows[absent].set(j, rows[i + lowest_bit(gaps)](j));
        ++absent;
      }
    }
    design.X = X, design.weights = data[kWeights], ++design.serial;
    design.count = n, design.roots_first = design.rows_first = 0;
    if (shape.fit_intercept) {
      design.total = n - absent;
      for (design.anchor = 0; design.weights[design.anchor] == 0;) ++design.anchor;
    }
    // One more row takes off what the move of the mean adds.
    for (int j : parts<Real>(p)) {
      Rough moment = sums(j);
      for (int i = 0; i < absent; ++i) moment = moment - design.rows[i](j);
      const Rough move = shape.fit_intercept ? moment * (1.0 / (n - absent)) : 0;
      design.rows[absent].set(j, move * square_root(double(n - absent)));
      design.shift.set(j, origin(j) + move);
      design.rest.set(j, (origin(j) - design.shift(j)) + move);
    }
    multiply(design.gram, Into::kReplace, transposed(design.rows), design.rows, p, absent + 1, p);
    Rough worst = 1;
    design.valid = design.usable = true;
    for (int j : parts<Real>(p)) {
      for (int k = 0; k < p; ++k) design.gram[k].set(j, gram[k](j) - design.gram[k](j));
      const Rough whole = gather(gram[j].entries + j, gram.stride + 1, p - j);
      const Rough squares = gather(design.gram[j].entries + j, gram.stride + 1, p - j);
      design.squares.set(j, squares), design.lengths.set(j, square_root(squares));
      design.usable &= !any((!in_range(squares)) & (indices<Real>(j) < p));
      worst = maximum(worst, where(squares > 0, whole / squares, 1));
    }
    growth = 2 * largest(worst);
    return design.usable;
  }

 private:
  OUTLINE void adopt(const In* shared) {
    X = shared;
    const int n = shape.n;
    for (int j : parts<Real>(p)) {
      Rough total = 0, moment = 0;
      for (Index i = 0; shape.fit_intercept && i < n; ++i)
        total = total + load<Real>(X + i * p + j, p - j);
      origin.set(j, total * (1.0 / n));
      for (Index i = 0; i < n; ++i) {
        rows[i].set(j, load<Real>(X + i * p + j, p - j) - origin(j));
        moment = moment + rows[i](j);
      }
      sums.set(j, moment);
    }
    multiply(gram, Into::kReplace, transposed(rows), rows, p, n, p);
  }
};

}  // namespace JAXMAP_BUILD
