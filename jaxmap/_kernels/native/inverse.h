// The inverse of a symmetric matrix whose entries are at most about 1, by Gauss-Jordan sweeps.
//
// Sweeping pivot k subtracts v vᵀ / pivot, where v is row k less 1 at the pivot. All the sweeps
// together turn A into 2I − A⁻¹. A block of them is applied as one matrix product.
#pragma once
#include "products.h"

namespace JAXMAP_BUILD {

// A pivot under this many roundings of the matrix has too few digits to go on with.
constexpr double kSmallestPivot = 16;

// What the sweeps add to the error of each entry of the matrix.
template <class Real, class Bound = double>
INLINE Bound sweep_error(int size) {
  return Bound(Digits<Real>::kRoundoff) * square_root(Bound(size)) / 2;
}

// Multiplying by a swept inverse can lose more than a solve does: at worst, the root of its norm
// more. Up to this root, the margin in the estimates of rounding covers that.
constexpr double kCoveredLoss = 10;
template <class Bound>
INLINE Bound product_loss(Bound norm) {
  return greater<Bound>(square_root(norm) / Bound(kCoveredLoss), 1);
}

template <class Real>
struct Inverse {
  using Rough = RoughPart<Real>;
  static constexpr int kDepth = 16;

  Matrix<Real> matrix;  // A before `sweep`, and its inverse after
  Matrix<Real> changes, shares;
  const int kept;           // how many directions are wanted
  Matrix<Real> directions;  // the rows of a lower triangle whose Gram matrix is the inverse
  Row<Plain<Real>> pivots;  // their sizes, or 0 in the rows that are left out
  // The Frobenius norm, which is how much independent errors in a right-hand side grow.
  double norm = 0;
  bool singular = false;  // whether a wanted row was left out

  INLINE Inverse(Arena& arena, int size, int kept = 0)
      : matrix(arena.matrix<Real>(size, size)),
        changes(arena.matrix<Real>(lesser(size, kDepth), size)),
        shares(arena.matrix<Real>(lesser(size, kDepth), size)),
        kept(kept),
        directions(arena.matrix<Real>(kept, kept)),
        pivots(arena.row<Plain<Real>>(size)) {}

  // Rows where `signs` is 0 are left out, and are 0 in the inverse. The others' pivots must have
  // its sign. `rounding` is the error of A's entries.
  INLINE void sweep(int size, Row<Plain<Real>> signs, double rounding) {
    const Plain<Real> smallest = kSmallestPivot * rounding;
    Plain<Real> weakest = 1;
    singular = false;
    pivots.fill(size, 0);
    int depth = 0;
    for (int k = 0; k < size; ++k) {
      if (k < kept) directions[k].fill(kept, 0);
      if (signs[k] != 0) {
        const Real pivot = current_row(k, depth, size);
        const Plain<Real> height = signs[k] > 0 ? rough(pivot) : -rough(pivot);
        if (height > smallest) {
          const Part<Real> weight = Real(-1) / pivot;
          for (int j : parts<Real>(size)) shares[depth].set(j, changes[depth](j) * weight);
          if (k < kept) keep_direction(k, changes[depth], height);
          weakest = lesser(weakest, height), pivots.put(k, height), ++depth;
        } else {
          singular = true;
        }
      }
      if (depth == kDepth || (depth && k + 1 == size)) {
        multiply(matrix, Into::kAdd, transposed(shares), changes, size, depth, size);
        depth = 0;
      }
    }
    Rough squares = 0;
    for (int j : parts<Real>(size)) {
      const Rough columns = indices<Real>(j), kept = pivots(j);
      for (int i = 0; i < size; ++i) {
        const Rough twice_identity = where(columns == Plain<Real>(i), Rough(2), 0);
        const Part<Real> part = where(kept * pivots[i] == 0, 0, twice_identity - matrix[i](j));
        matrix[i].set(j, part);
        squares = squares + rough(part) * rough(part);
      }
    }
    // With pivots of both signs, the sweeps may pass through larger numbers than they end with.
    norm = greater<double>(square_root(double(sum(squares))), 1 / weakest);
  }

 private:
  // Before its sweep, row k has the regression of column k on those before it.
  INLINE void keep_direction(int k, Row<Real> row, Plain<Real> pivot) const {
    const Rough gain = 1 / square_root(pivot);
    for (int j : parts<Real>(kept)) {
      const Rough columns = indices<Real>(j), own = where(columns == Plain<Real>(k), gain, 0);
      const Rough earlier = where(pivots(j) == 0, 0, rough(row(j)) * gain);
      directions[k].set(j, own - earlier);
    }
  }

  // Leaves v for pivot k in `changes[depth]`, and returns the pivot.
  INLINE Real current_row(int k, int depth, int size) const {
    Real pivot = matrix[k][k];
    for (int i = 0; i < depth; ++i) pivot = pivot + shares[i][k] * changes[i][k];
    for (int j : parts<Real>(size)) {
      Part<Real> part = matrix[k](j) - where(indices<Real>(j) == Plain<Real>(k), Rough(1), 0);
      for (int i = 0; i < depth; ++i) part = multiply_add(shares[i][k], changes[i](j), part);
      changes[depth].set(j, part);
    }
    return pivot;
  }
};

}  // namespace JAXMAP_BUILD
