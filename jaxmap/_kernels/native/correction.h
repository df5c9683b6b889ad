// The moments of one contrast's sandwich variance, as `_statistics/moments.py` has them. `init` is
// the contrast, `lower` its weight on the intercept, `upper` the share of common noise in the
// second working model, and `parameter` the number of lags.
//
// A unit is a cluster, or else a row. With Ω = Σ - (Z Aᵀ + A Zᵀ) / 2, all follows from each unit's
// totals of g Z and g A. A design in which some unit may hide a contrast is left unfinished.
#pragma once
#include <algorithm>

#include "basis.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
class CorrectionRung : Shaped {
  static constexpr int kMostLags = 64, kChoices = 3;
  static constexpr double kLargestVariance = 4, kLeastResidual = 1e-3;

  Basis<In> basis;
  const int n, m;
  // `effects` has each cluster's total of Z times `roots`, which are the loadings of its effect.
  Matrix<double> Z, effects, totals[2], paired[2], work, grams[2], mixed, products[3];
  Row<double> roots, factors, g, along, common, own, leaks, truths, shown, row, padded;
  int *unit_of, *seen;
  int units = 0, lags = 0;
  double given_lags = 0;
  bool is_usable = false, is_flat = false;

 public:
  static bool suits(Known) { return true; }

  CorrectionRung(Known shape, Arena& arena)
      : Shaped(shape), basis(shape, arena), n(shape.n), m(basis.m) {
    for (auto matrix : {&Z, &effects, totals, totals + 1, paired, paired + 1, &work})
      *matrix = arena.matrix<double>(m, n);
    for (auto matrix : {grams, grams + 1, &mixed, products, products + 1, products + 2})
      *matrix = arena.matrix<double>(m, m);
    for (auto one : {&roots, &factors, &g, &common, &own, &leaks, &truths, &shown, &row})
      *one = arena.row<double>(n);
    along = arena.row<double>(m), padded = arena.row<double>(arena.padded(n) + 2 * kMostLags);
    unit_of = arena.take<int>(n), seen = arena.take<int>(n);
  }

  bool run(const Job& job, Index first, Index last, bool) {
    bool unfinished = false;
    for (Cursor<In> cursor(job, first); cursor.index < last; cursor.advance(job)) {
      const Dataset<In>& data = cursor.data;
      if (basis.adopt(data)) is_usable = basis.is_regular && prepare(data);
      std::fill_n(data[kSums], 7, In(0));
      if (is_usable) answer(data);
      const bool done = is_usable || basis.rows <= basis.flats;
      *data.integer(kStatus) = done ? kConverged : kUnfinished, unfinished |= !done;
    }
    return unfinished;
  }

 private:
  template <class Part>
  static INLINE void write(Row<double> out, int size, Part part) {
    for (int i : parts<double>(size)) out.set(i, part(i));
  }

  // Each unit's total of the product of two rows.
  OUTLINE void total(Row<double> out, Row<double> a, Row<double> b) const {
    if (!has(shape, kLabels)) return write(out, n, [&](int i) { return a(i) * b(i); });
    out.fill(units, 0);
    double running = 0;  // so that neighbours in one cluster do not wait for memory
    for (int i = 0; i < n; ++i) {
      running += a[i] * b[i];
      if (i + 1 == n || unit_of[i + 1] != unit_of[i])
        out.entries[unit_of[i]] += running, running = 0;
    }
  }

  // The product with K, or with the squares of its entries.
  OUTLINE void pair(Row<double> out, Row<double> values, bool squares) const {
    if (lags) std::copy_n(values.entries, n, padded.entries + kMostLags);
    const double step = 1 / (double(given_lags) + 1);
    for (int i : parts<double>(units)) {
      Doubles sum = values(i);
      const double* const middle = padded.entries + kMostLags + i;
      for (int k = 1; k <= lags; ++k) {
        const double tap = 1 - k * step;
        const Doubles both =
            load<double>(middle - k, kLanes<double>) + load<double>(middle + k, kLanes<double>);
        sum = multiply_add(both, squares ? tap * tap : tap, sum);
      }
      out.set(i, sum * (squares ? factors(i) * factors(i) : factors(i)));
    }
  }

  OUTLINE void gram(Matrix<double> out, Matrix<double> a, Matrix<double> b, int size) const {
    for (int j = 0; j < m; ++j) dot_rows(out[j], b, a[j], m, size);
  }
  // Adds, for each of so many places, a multiple of the product of two columns.
  OUTLINE void add_products(Row<double> out, double times, Matrix<double> a, Matrix<double> b,
                            int size) const {
    for (int j = 0; j < m; ++j)
      write(out, size, [&](int i) { return out(i) + a[j](i) * b[j](i) * times; });
  }
  INLINE double trace(Matrix<double> a, Matrix<double> b) const {
    double sum = 0;
    for (int j = 0; j < m; ++j)
      for (int k = 0; k < m; ++k) sum += a[j][k] * b[k][j];
    return sum;
  }

  OUTLINE bool prepare(const Dataset<In>& data) {
    given_lags = *data[kParameter], lags = lesser<double>(given_lags, n - 1), units = n;
    if (lags > kMostLags) return false;
    padded.fill(rounded_up(n, kLanes<double>) + 2 * kMostLags, 0);
    write(roots, n, [&](int i) { return square_root(basis.metric(i)); });
    for (int j = 0; j < m; ++j)
      write(Z[j], n, [&](int i) { return roots(i) * basis.columns[j](i); });
    g.fill(n, 0), add_products(g, 1, Z, Z, n), gram(grams[0], Z, Z, n);
    if (has(shape, kLabels) && !number_clusters(data[kLabels])) return false;
    write(row, n, [&](int i) { return where(roots(i) > 0, Doubles(1), 0); });
    const double dof = basis.rows - inner(g, row, n);
    is_flat = basis.flats == m, total(leaks, g, row);
    if (*std::max_element(leaks.entries, leaks.entries + units) > 1 - kLeastResidual) return false;
    const double factor =
        has(shape, kLabels) ? units / (units - 1.0) * (basis.rows - 1) / dof : basis.rows / dof;
    write(factors, units, [&](int i) {
      const Doubles found =
          has(shape, kLabels) || given_lags ? Doubles(factor) : 1 / ((1 - g(i)) * (1 - g(i)));
      return where(indices<double>(i) < units, found, 0);
    });
    for (int j = 0; j < m; ++j) effects[j].fill(units, 0), grams[1][j].fill(m, 0);
    if (!has(shape, kLabels)) return common.fill(n, 0), true;
    write(roots, n, [&](int i) { return roots(i) * square_root(units / basis.total); });
    for (int j = 0; j < m; ++j) total(effects[j], roots, Z[j]);
    gram(grams[1], effects, effects, units);
    return units > 1;
  }

  OUTLINE bool number_clusters(const In* labels) {
    std::fill_n(seen, n, -1), units = 0;
    for (int i = 0; i < n; ++i) {
      unit_of[i] = 0;
      if (roots[i] == 0) continue;
      if (labels[i] < 0) return false;
      int& number = seen[int(labels[i])];
      unit_of[i] = number = number < 0 ? units++ : number;
    }
    return true;
  }

  // `sums` has the bias, the doubt and the size under each working model, and then the rank.
  OUTLINE void answer(const Dataset<In>& data) {
    const double level = *data[kLower];
    for (int j = 0; j < m; ++j) {
      const double* const to_coef = basis.columns[j].entries + basis.tail;
      double sum = shape.fit_intercept ? level * to_coef[p] : 0;
      for (int k = 0; k < p; ++k) sum += (data[kInit][k] - level * basis.mean[k]) * to_coef[k];
      along.put(j, sum);
    }
    combine(g, Into::kReplace, along, Z, m, n);
    const double squares = inner(g, g, n);
    if (!(squares > 0 && is_finite(squares))) return;
    write(g, n, [&, unit = 1 / square_root(squares)](int i) { return g(i) * unit; });
    for (int j = 0; j < m; ++j)
      total(totals[0][j], g, Z[j]), pair(paired[0][j], totals[0][j], false);
    gram(products[0], totals[0], paired[0], units), total(own, g, g);
    multiply(work, Into::kReplace, as_is(products[0]), Z, m, m, n);
    leaks.fill(units, 0);
    for (int j = 0; j < m; ++j) {
      total(row, work[j], Z[j]);
      write(leaks, units,
            [&](int i) { return leaks(i) + row(i) - 2 * paired[0][j](i) * totals[0][j](i); });
    }
    if (has(shape, kLabels)) total(common, g, roots);
    moments(0, data[kSums]), data[kSums][6] = 1;
    if (has(shape, kLabels)) moments(*data[kUpper], data[kSums] + 3);
  }

  // For Σ with this share of common noise.
  OUTLINE void moments(double share, In* out) {
    write(truths, units,
          [&](int i) { return own(i) * (1 - share) + common(i) * common(i) * share; });
    write(shown, units, [&](int i) { return factors(i) * truths(i) + leaks(i) * (1 - share); });
    if (share) {
      multiply(work, Into::kReplace, as_is(products[0]), effects, m, m, units);
      for (int j = 0; j < m; ++j)
        write(work[j], units, [&](int i) { return work[j](i) - 2 * paired[0][j](i) * common(i); });
      add_products(shown, share, work, effects, units);
    }
    const int A = share || !is_flat;  // otherwise A is Z
    if (A) {
      for (int j = 0; j < m; ++j) {
        write(mixed[j], m,
              [&](int k) { return grams[0][j](k) * (share - 1) - grams[1][j](k) * share; });
        write(totals[1][j], units, [&](int i) {
          return (totals[0][j](i) * (1 - share) + common(i) * effects[j](i) * share) * 2;
        });
      }
      multiply(totals[1], Into::kAdd, as_is(mixed), totals[0], m, m, units);
      for (int j = 0; j < m; ++j) pair(paired[1][j], totals[1][j], false);
      gram(products[1], totals[0], paired[1], units),
          gram(products[2], totals[1], paired[1], units);
    }
    double mean = inner(factors, truths, units);
    for (int j = 0; j < m; ++j) mean -= products[A][j][j];
    pair(row, truths, true), add_products(row, -2, paired[0], paired[A], units);
    const double low_rank = trace(products[A], products[A]) + trace(products[0], products[2 * A]);
    out[1] = (inner(row, truths, units) + low_rank / 2) / (mean * mean);
    double bias = 0;
    for (int choice = 0; choice <= kChoices; ++choice) {
      write(row, units, [&](int i) {
        return choice ? where(shown(i) < truths(i) * bias, Doubles(kLargestVariance), 1) : 1;
      });
      if (!choice) out[2] = inner(row, truths, units);
      bias = inner(row, shown, units) / inner(row, truths, units);
    }
    out[0] = bias;
  }
};

}  // namespace JAXMAP_BUILD
