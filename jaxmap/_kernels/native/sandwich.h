// The sandwich covariance of a ridge fit, as `_statistics/covariance_types.py` and
// `_statistics/sandwich.py` have it. `parameter` is the number of lags. A dataset for which some
// variance is unknown is left unfinished.
#pragma once
#include <algorithm>

#include "basis.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
class SandwichRung : Shaped {
  static constexpr double kNearlyExact = 1e-5, kNegligible = 1e-8, kInputRoundings = 4;

  Basis<In> basis;
  const int n, m;
  // A response is what a unit of each row's weighted residual does to one coefficient.
  Matrix<double> responses, moves, joint;
  Row<double> gains, pulls, totals, shift;
  double dof = 0, factor = 1;
  bool is_usable = false;

 public:
  static bool suits(Known) { return true; }

  SandwichRung(Known shape, Arena& arena)
      : Shaped(shape),
        basis(shape, arena),
        n(shape.n),
        m(basis.m),
        responses(arena.matrix<double>(m, basis.size)),
        moves(arena.matrix<double>(m, 2 * n)),
        joint(arena.matrix<double>(p + 1, p + 1)),
        gains(arena.row<double>(n)),
        pulls(arena.row<double>(n)),
        totals(arena.row<double>(n)),
        shift(arena.row<double>(p)) {}

  bool run(const Job& job, Index first, Index last, bool) {
    bool unfinished = false;
    for (Cursor<In> cursor(job, first); cursor.index < last; cursor.advance(job)) {
      const Dataset<In>& data = cursor.data;
      if (basis.adopt(data)) is_usable = basis.is_regular && prepare(data);
      const bool found = is_usable && basis.fit(data) && estimate(data);
      found ? answer(data) : void(std::fill_n(data[kSums], 5, In(0)));
      const bool done = found || !basis.is_valid;  // the posterior has flagged that
      *data.integer(kStatus) = done ? kConverged : kUnfinished, unfinished |= !done;
    }
    return unfinished;
  }

 private:
  OUTLINE bool prepare(const Dataset<In>& data) {
    const Matrix<double> to_coef = {basis.columns.entries + basis.tail, basis.columns.stride};
    multiply(responses, Into::kReplace, transposed(to_coef), basis.columns, m, m, basis.size);
    const bool is_hc3 = !has(shape, kLabels) && *data[kParameter] == 0;
    Doubles leverages = 0;
    for (int i : parts<double>(n)) {
      Doubles leverage = 0;
      for (int j = 0; j < m; ++j) leverage = leverage + basis.columns[j](i) * basis.columns[j](i);
      leverage = leverage * basis.metric(i), leverages = leverages + leverage;
      if (any(leverage > 1 - kNearlyExact)) return false;
      gains.set(i, is_hc3 ? basis.metric(i) / (1 - leverage) : basis.metric(i));
    }
    dof = basis.rows - sum(leverages);
    factor = is_hc3 ? 1 : basis.rows / dof / (*data[kParameter] + 1.0);
    if (has(shape, kLabels)) {
      double clusters = 0;
      totals.fill(n, 0);
      for (int i = 0; i < n; ++i) {
        if (gains[i] == 0) continue;
        if (data[kLabels][i] < 0) return false;
        double& total = totals.entries[int(data[kLabels][i])];
        clusters += total == 0, total += gains[i];
      }
      factor = clusters / (clusters - 1) * (basis.rows - 1) / dof, dof = clusters - 1;
    }
    return dof > 0.5;
  }

  // Writes the independent moves of one coefficient, and returns how many they are.
  INLINE int independent(const Dataset<In>& data, Row<double> response, Row<double> out) const {
    const double lags = *data[kParameter];
    if (has(shape, kLabels)) {
      out.fill(n, 0);
      for (int i = 0; i < n; ++i)
        if (gains[i] != 0) out.entries[int(data[kLabels][i])] += response[i] * pulls[i];
      return n;
    }
    if (lags == 0) {
      for (int i : parts<double>(n)) out.set(i, response(i) * pulls(i));
      return n;
    }
    const int width = lesser<double>(lags + 1, n), count = n + width;
    out.set((count - 1) / kLanes<double> * kLanes<double>, 0);
    double total = 0;
    for (int i = 0; i < n; ++i) out.put(i, total += response[i] * pulls[i]);
    std::fill(out.entries + n, out.entries + count, total);
    for (int i = count - 2; i >= width; --i) out.entries[i] -= out[i - width];
    out.put(count - 1, total * square_root(lags + 1 - width));
    return count;
  }

  OUTLINE bool estimate(const Dataset<In>& data) {
    Doubles misfit = 0;
    for (int i : parts<double>(n)) {
      pulls.set(i, basis.residual(i) * gains(i));
      misfit = misfit + basis.residual(i) * basis.residual(i) * basis.metric(i);
    }
    int count = 0;
    double terms = basis.y_squares;
    for (int j = 0; j < m; ++j) count = independent(data, responses[j], moves[j]);
    for (int j = 0; j < p; ++j) {
      const double part = basis.mean[j] * coef(data, j);
      terms += basis.total * part * part;
    }
    const double rounding = kInputRoundings * Digits<In>::kRoundoff;
    const double floor =
        sum(misfit) <= rounding * rounding * terms ? rounding * rounding * terms : 0;
    joint[p].fill(p + 1, 0);
    for (int j = 0; j < m; ++j) {
      dot_rows(joint[j], moves, moves[j], j + 1, count);
      Doubles apart = 0;  // what the variance would be if no residuals cancelled
      for (int i : parts<double>(count > n || has(shape, kLabels) ? n : 0))
        apart = multiply_add(responses[j](i) * pulls(i), responses[j](i) * pulls(i), apart);
      if (!(joint[j][j] * factor >= kNegligible * sum(apart) && joint[j][j] < Digits<In>::kHuge))
        return false;
      for (int k = 0; k <= j; ++k)
        joint[j].put(k, joint[j][k] * factor + floor * responses[j][basis.tail + k]);
    }
    return true;
  }

  INLINE double coef(const Dataset<In>& data, int j) const {
    return data[kLoc][j * (shape.per_feature >> kLoc & 1)] - basis.residual[basis.tail + j];
  }
  static INLINE void put_pair(In* high, In* low, double value) {
    *high = value, *low = value - *high;
  }

  // Factorises the covariance in place, and finds the row at which the fit is independent of it.
  OUTLINE void answer(const Dataset<In>& data) {
    const double least = 1000 * Digits<double>::kRoundoff, level_variance = joint[p][p];
    for (int i = 0; i <= p; ++i) {
      const double variance = joint[i][i];
      if (i < p) data[kStd][i] = square_root(variance);
      for (int j = 0; j <= i; ++j) {
        double left = joint[i][j];
        if (i < p) data[kTriangleRoot][i * p + j] = data[kTriangleRoot][j * p + i] = left;
        for (int k = 0; k < j; ++k) left -= joint[i][k] * joint[j][k];
        if (i == j)
          joint[i].put(i, left > least * variance ? square_root(left) : 0);
        else
          joint[i].put(j, joint[j][j] > 0 ? left / joint[j][j] : 0);
      }
    }
    double level = shape.fit_intercept ? basis.level - basis.residual[basis.tail + p] : 0;
    for (int j = p; j--;) {
      double left = -joint[p][j];
      for (int k = j + 1; k < p; ++k) left -= joint[k][j] * shift[k];
      shift.put(j, joint[j][j] > 0 ? left / joint[j][j] : 0), level += shift[j] * coef(data, j);
      put_pair(data[kMeanRow] + j, data[kMeanRow] + p + j, basis.mean[j] + shift[j]);
      for (int k = 0; k < p; ++k)
        put_pair(data[kTriangleInverse] + j * p + k, data[kTriangleInverseLow] + j * p + k,
                 k < j ? 0 : joint[k][j]);
    }
    put_pair(data[kSums], data[kSums] + 1, level);
    data[kSums][2] = greater(joint[p][p] * joint[p][p], Digits<double>::kRoundoff * level_variance);
    data[kSums][3] = dof, data[kSums][4] = has(shape, kLabels) ? shared_noise(data) : 0;
  }

  // By the analysis of variance. `totals` has each cluster's weight.
  OUTLINE double shared_noise(const Dataset<In>& data) const {
    const Row<double> sums = moves[0];
    double between = 0, whole = 0;
    sums.fill(n, 0);
    for (int i = 0; i < n; ++i)
      if (gains[i] != 0)
        sums.entries[int(data[kLabels][i])] += pulls[i], whole += pulls[i] * basis.residual[i];
    for (int i = 0; i < n; ++i) between += totals[i] > 0 ? sums[i] * sums[i] / totals[i] : 0;
    const double within = (whole - between) * dof;
    between *= basis.rows - (dof + 1);
    return between > 0 ? greater(1 - within / between, 0.0) : 0;
  }
};

}  // namespace JAXMAP_BUILD
