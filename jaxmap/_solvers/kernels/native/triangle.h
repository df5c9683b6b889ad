// The R of X = Q R and its inverse, from which the posterior's spreads are made.
//
// The Gram matrix of floats, formed in doubles, has all the digits that QR in floats would keep. So
// R is its Cholesky factor, which takes half the multiplications, and those as matrix products.
#pragma once
#include "response.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
struct Triangle : Shaped {
  Design<In, Real> design;
  Matrix<Real> upper, inverse;
  Row<Real> known;  // what the rows found so far contribute to the next

  static INLINE bool suits(Known) { return true; }

  INLINE Triangle(Known shape, Arena& arena)
      : Shaped(shape),
        design(shape, arena),
        upper(arena.matrix<Real>(p, p)),
        inverse(arena.matrix<Real>(has(shape, kUpperInverse) ? p : 0, p)),
        known(arena.row<Real>(p)) {}

  INLINE void read(Response<In, Real>*, int) {}

  INLINE Status solve(const Response<In, Real>& one, int, int, const In*) {
    // The Gram matrix's own rounding, put on its diagonal, keeps it definite when X is singular.
    // That moves a column by about one rounding of the input, as QR does.
    const Real margin = design.rounding * square_root(double(p));
    for (int k = 0; k < p; ++k) {
      known.fill(p, 0);
      combine<Real>(known, Into::kAdd, upper.entries + k, upper.stride, upper, k, p);
      const Real own = design.squares[k], pivot = greater(own - known[k], Real(0)) + own * margin;
      const Real height = square_root(pivot), weight = own == 0 ? 0 : 1 / height;
      for (int j : parts<Real>(p))
        upper[k].set(j, beyond(k, j, height, (design.gram[k](j) - known(j)) * weight));
    }
    write_out(one.data[kUpper], upper);
    if (!has(shape, kUpperInverse)) return kConverged;

    for (int k = p - 1; k >= 0; --k) {
      known.fill(p, 0);
      const Matrix<Real> below{inverse[k + 1].entries, inverse.stride};
      combine(known, Into::kAdd, upper[k].from(k + 1), below, p - 1 - k, p);
      const Real weight = 1 / upper[k][k];
      for (int j : parts<Real>(p)) inverse[k].set(j, beyond(k, j, weight, known(j) * -weight));
    }
    write_out(one.data[kUpperInverse], inverse);
    return kConverged;
  }

 private:
  // The part at column j of row k of an upper triangle.
  INLINE Part<Real> beyond(int k, int j, Real diagonal, Part<Real> rest) const {
    const Part<Real> columns = indices<Real>(j);
    return where(columns == k, diagonal, where((columns > k) & (columns < p), rest, 0));
  }

  INLINE void write_out(In* out, Matrix<Real> matrix) const {
    for (int k = 0; k < p; ++k)
      for (int j : parts<Real>(p)) store(out + Index(k) * p + j, matrix[k](j), p - j);
  }
};

}  // namespace JAXMAP_BUILD
