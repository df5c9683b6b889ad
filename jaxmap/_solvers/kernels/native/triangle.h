// The R of X = Q R and its inverse, by Householder's method, one slab of rows at a time.
#pragma once
#include "rung.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
struct Triangle : Shaped {
  Design<In, Real> design;
  Matrix<Real> upper, inverse;
  Row<Real> sums;

  static INLINE bool suits(Known) { return true; }

  INLINE Triangle(Known shape, Arena& arena)
      : Shaped(shape),
        design(shape, arena),
        upper(arena.matrix<Real>(p, p)),
        inverse(arena.matrix<Real>(has(shape, kTriangleInverse) ? p : 0, p)),
        sums(arena.row<Real>(p)) {}

  INLINE void read(Response<In, Real>*, int) {}

  INLINE Status solve(const Response<In, Real>& one, int, int, const In*) {
    for (int k = 0; k < p; ++k) upper[k].fill(p, 0);
    for (Index first = 0; first < shape.n; first += shape.slab) {
      design.stage(first);
      for (int k = 0; k < p; ++k) reflect(k);
      design.rows_first = -1;
    }
    write_out(one.data[kTriangleRoot], upper);
    if (!has(shape, kTriangleInverse)) return kConverged;

    for (int k = p - 1; k >= 0; --k) {
      sums.fill(p, 0);
      const Matrix<Real> below{inverse[k + 1].entries, inverse.stride};
      combine(sums, Into::kAdd, upper[k].from(k + 1), below, p - 1 - k, p);
      const Real weight = 1 / upper[k][k];
      for (int j : parts<Real>(p)) inverse[k].set(j, beyond(k, j, weight, sums(j) * -weight));
    }
    write_out(one.data[kTriangleInverse], inverse);
    return kConverged;
  }

 private:
  // Moves the slab's column k into row k of the triangle. No pivot is negative, so nothing cancels.
  INLINE void reflect(int k) {
    const int first = k / kPartSize<Real> * kPartSize<Real>, width = p - first;
    const Matrix<Real> rows{design.rows.entries + first, design.rows.stride};
    const Row<Real> own = upper[k].from(first);
    const int column = k - first;
    combine<Real>(sums, Into::kReplace, rows.entries + column, rows.stride, rows, design.count,
                  width);
    if (sums[column] == 0) return;
    const Real pivot = own[column], radius = square_root(pivot * pivot + sums[column]);
    for (int j : parts<Real>(width)) {
      const Part<Real> turned = beyond(k, first + j, radius, (own(j) * pivot + sums(j)) / radius);
      sums.set(j, beyond(k, first + j, 0, (own(j) + turned) / -(pivot + radius)));
      own.set(j, turned);
    }
    for (int i = 0; i < design.count; ++i) {
      const Part<Real> share = rows[i][column];
      for (int j : parts<Real>(width)) rows[i].set(j, multiply_add(share, sums(j), rows[i](j)));
    }
  }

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

template <class In, class Real>
using TriangleRung = PanelRung<In, Real, Triangle>;

}  // namespace JAXMAP_BUILD
