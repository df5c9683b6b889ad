// On a CPU, a basis of a design's columns in which the Hessian is the identity; and a Hessian at
// each of several nodes, factorised side by side.
//
// A vector has an entry for each row, and from `tail` on the coefficients that would make those,
// with the level at the mean row last. Its metric is the weights, and then the prior's ridges.
#pragma once
#include "products.h"
#include "tails.h"

namespace JAXMAP_BUILD {

INLINE double inner(Row<double> a, Row<double> b, int size) {
  Doubles terms = 0;
  for (int k : parts<double>(size)) terms = multiply_add(a(k), b(k), terms);
  return sum(terms);
}

template <class In>
struct Basis : Shaped {
  // Up to this square of the condition number, one pass of Gram and Schmidt keeps eight digits.
  static constexpr double kWorstCondition = 1e8;

  const int n, m, tail, size;
  Matrix<double> columns;
  Row<double> metric, mean, residual, along;
  double total = 0, level = 0, y_squares = 0;
  int rows = 0, flats = 0;
  bool is_valid = false, is_regular = false;

  Basis(Known shape, Arena& arena)
      : Shaped(shape),
        n(shape.n),
        m(p + shape.fit_intercept),
        tail(arena.padded(n)),
        size(tail + m),
        columns(arena.matrix<double>(m, size)) {
    for (auto row : {&metric, &residual, &weighted}) *row = arena.row<double>(size);
    for (auto row : {&mean, &along, &squares}) *row = arena.row<double>(p + 1);
  }

  // Returns whether the design is another than the last.
  INLINE bool adopt(const Dataset<In>& data) {
    bool is_new = false;
    for (const Operand k : {kX, kWeights, kNoise, kGaussianScale, kLabels})
      is_new |= data[k] != known[k];
    if (is_new) known = data, is_regular = weigh() && orthogonalise();
    return is_new;
  }

  // Leaves y's residual, and minus its coefficients' offset from `loc`. False if y is not finite.
  OUTLINE bool fit(const Dataset<In>& data) {
    Doubles levels = 0, lengths = 0, shifts = 0;
    residual.from(tail).fill(m, 0);
    for (int i : parts<double>(tail)) {
      const Doubles y = i < n ? where(metric(i) > 0, load<double>(data[kY] + i, n - i), 0) : 0;
      levels = multiply_add(y, metric(i), levels), lengths = lengths + y * y * metric(i);
      residual.set(i, y);
    }
    level = shape.fit_intercept ? sum(levels) / total : 0, y_squares = sum(lengths);
    for (int i : parts<double>(n)) residual.set(i, where(metric(i) > 0, residual(i) - level, 0));
    for (int j : parts<double>(p)) {
      along.set(j, data.template parameter<double>(shape, kLoc, j));
      shifts = shifts + magnitude(along(j));
    }
    for (int i = 0; sum(shifts) != 0 && i < n; ++i)
      for (int j = 0; j < p && metric[i] > 0; ++j) residual.entries[i] -= centred(i, j) * along[j];
    if (!(y_squares < Digits<double>::kRange) || !is_finite(sum(shifts))) return false;
    const double before = reduce(residual, m);
    if (sizeof(In) == 8 || energy(residual) * 100 < before) reduce(residual, m);
    return true;
  }

  INLINE double energy(Row<double> vector) const {
    Doubles terms = 0;
    for (int k : parts<double>(size)) terms = multiply_add(vector(k) * metric(k), vector(k), terms);
    return sum(terms);
  }

 private:
  Dataset<In> known = {};
  Row<double> weighted, squares;

  INLINE double centred(int i, int j) const { return known[kX][Index(i) * p + j] - mean[j]; }
  INLINE double scale(int j) const {
    if (j == p || !has(shape, kGaussianScale)) return __builtin_inf();
    return known[kGaussianScale][j * (shape.per_feature >> kGaussianScale & 1)];
  }

  OUTLINE bool weigh() {
    const double noise = has(shape, kNoise) ? *known[kNoise] : 1;
    is_valid = noise > 0 && is_finite(noise);
    metric.fill(size, 0), mean.fill(p + 1, 0), total = rows = flats = 0;
    const In* first = nullptr;  // measured from this row, a constant column is exactly 0
    for (int i = 0; i < n; ++i) {
      const double weight = has(shape, kWeights) ? known[kWeights][i] : 1;
      is_valid &= weight >= 0 && is_finite(weight);
      if (!(weight > 0)) continue;
      const In* const row = known[kX] + Index(i) * p;
      metric.put(i, weight), total += weight, first = rows++ ? first : row;
      for (int j : parts<double>(p * shape.fit_intercept))
        mean.set(
            j, mean(j) + weight * (load<double>(row + j, p - j) - load<double>(first + j, p - j)));
    }
    for (int j = 0; j < p && rows && shape.fit_intercept; ++j)
      mean.put(j, first[j] + mean[j] / total);
    for (int j = 0; j < m; ++j) {
      const double root = scale(j) > 0 ? noise / scale(j) : 0;
      metric.put(tail + j, root * root), flats += scale(j) > Digits<double>::kHuge;
      is_valid &= scale(j) >= 0;
    }
    return is_valid && rows > flats;
  }

  // Takes off a vector its part along the first columns, and returns that part's energy.
  INLINE double reduce(Row<double> vector, int count) {
    for (int k : parts<double>(size)) weighted.set(k, -vector(k) * metric(k));
    along.fill(p + 1, 0);
    dot_rows(along, columns, weighted, count, size);
    combine(vector, Into::kAdd, along, columns, count, size);
    return inner(along, along, count);
  }

  OUTLINE bool orthogonalise() {
    double condition = 0;
    for (int j = 0; j < m; ++j) columns[j].fill(size, 0);
    for (int j = 0; j < m; ++j) {
      const Row<double> column = columns[j];
      squares.put(j, 0);
      if (scale(j) == 0) continue;
      for (int i = 0; i < n; ++i) column.put(i, metric[i] == 0 ? 0 : j == p ? 1 : centred(i, j));
      column.put(tail + j, 1), squares.put(j, energy(column));
      if (!(squares[j] < Digits<double>::kRange && squares[j] * Digits<double>::kRange > 1))
        return false;
      if (j) reduce(column, j);
      const double unit = 1 / square_root(energy(column));
      for (int k : parts<double>(size)) column.set(k, column(k) * unit);
      for (int k = 0; k <= j; ++k) condition += column[tail + k] * column[tail + k] * squares[k];
      if (!(condition < kWorstCondition)) return false;
    }
    return true;
  }
};

// The lower triangle of an m × m matrix for each node. Each entry is a row over the nodes.
struct NodeMatrices {
  const int m, nodes;
  Matrix<double> entries;

  NodeMatrices(int m, int nodes, Arena& arena)
      : m(m), nodes(nodes), entries(arena.matrix<double>(m * (m + 1) / 2, nodes)) {}

  INLINE Row<double> at(int i, int j) const { return entries[i * (i + 1) / 2 + j]; }
  INLINE void clear() const {
    for (int k = 0; k < m * (m + 1) / 2; ++k) entries[k].fill(nodes, 0);
  }
  // Adds the matrix `entry(i, j)`, times each node's share.
  template <class Entry>
  INLINE void add(Row<double> shares, Entry entry) const {
    for (int i = 0; i < m; ++i)
      for (int j = 0; j <= i; ++j) {
        const Doubles value = entry(i, j);
        for (int k : parts<double>(nodes))
          at(i, j).set(k, multiply_add(shares(k), value, at(i, j)(k)));
      }
  }

  // Cholesky's, with the diagonal inverted. Takes half the log determinant off `logs`.
  OUTLINE void factorise(Row<double> logs) const {
    for (int i = 0; i < m; ++i)
      for (int j = 0; j <= i; ++j)
        for (int k : parts<double>(nodes)) {
          Doubles left = at(i, j)(k);
          for (int a = 0; a < j; ++a) left = multiply_add(-at(i, a)(k), at(j, a)(k), left);
          if (i == j) {
            left = where(at(i, i)(k) == 0, 1, left);  // a pinned coefficient's
            logs.set(k, where(left > 0, logs(k) - logarithm(left) * 0.5, __builtin_nan("")));
          }
          at(i, j).set(k, i == j ? 1 / square_root(left) : left * at(j, j)(k));
        }
  }

  // Solves in place, for sides with a row for each unknown. Takes what each gains off `energies`.
  OUTLINE void solve(Matrix<double> sides, Row<double> energies) const {
    for (int i = 0; i < m; ++i)
      for (int k : parts<double>(nodes)) {
        Doubles left = sides[i](k);
        for (int a = 0; a < i; ++a) left = multiply_add(-at(i, a)(k), sides[a](k), left);
        left = left * at(i, i)(k);
        sides[i].set(k, left), energies.set(k, energies(k) - left * left);
      }
    for (int i = m; i--;)
      for (int k : parts<double>(nodes)) {
        Doubles left = sides[i](k);
        for (int a = i + 1; a < m; ++a) left = multiply_add(-at(a, i)(k), sides[a](k), left);
        sides[i].set(k, left * at(i, i)(k));
      }
  }
};

}  // namespace JAXMAP_BUILD
