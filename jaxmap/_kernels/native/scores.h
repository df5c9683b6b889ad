// The weighted RMS error and R² of a fit with no link, as `_labelled/scores.py` has them.
//
// `loc` is the coefficients and `parameter` the intercept. With `fit_intercept`, the residuals are
// taken about their mean.
#pragma once
#include <initializer_list>

#include "likelihood.h"
#include "products.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
class ScoresRung : Shaped {
  const int n, slab;
  Matrix<double> columns;  // of the slab of X that starts at `held`
  Row<double> coef, fitted, weights, values, residuals;
  const In* held = nullptr;

 public:
  static bool suits(Known) { return true; }

  ScoresRung(Known shape, Arena& arena)
      : Shaped(shape),
        n(shape.n),
        slab(shape.slab),
        columns(arena.matrix<double>(p, slab)),
        coef(arena.row<double>(p)),
        fitted(arena.row<double>(slab)) {
    for (auto row : {&weights, &values, &residuals}) *row = arena.row<double>(n);
  }

  bool run(const Job& job, Index first, Index last, bool) {
    for (Cursor<In> cursor(job, first); cursor.index < last; cursor.advance(job)) {
      const Dataset<In>& data = cursor.data;
      for (int j = 0; j < p; ++j) coef.put(j, data[kLoc][j]);
      for (int start = 0; start < n; start += slab) read(data, start, lesser(slab, n - start));
      const double error = mean_square(residuals, shape.fit_intercept);
      const double variance = mean_square(values, true);
      data[kScores][0] = square_root(error);
      data[kScores][1] = variance > 0 ? 1 - error / variance : error == 0;
    }
    return false;
  }

 private:
  INLINE void read(const Dataset<In>& data, int start, int count) {
    const In* const rows = data[kX] + Index(start) * p;
    for (int j = 0; rows != held && j < p; ++j) {
      columns[j].fill(count, 0);
      for (int i = 0; i < count; ++i) columns[j].put(i, rows[Index(i) * p + j]);
    }
    held = rows, combine(fitted, Into::kReplace, coef, columns, p, count);
    for (int i : parts<double>(count)) {
      auto part = [&](Operand k) { return load<double>(data[k] + start + i, count - i); };
      const Doubles weight = part(kWeights),
                    y = part(kY) - (has(shape, kOffset) ? part(kOffset) : 0);
      weights.set(start + i, weight), values.set(start + i, where(weight > 0, y, 0));
      residuals.set(start + i, where(weight > 0, y - (fitted(i) + *data[kParameter]), 0));
    }
  }

  // Measured from the first that is present, equal values are exactly 0.
  INLINE double mean_square(Row<double> row, bool centred) const {
    int first = 0;
    while (first < n - 1 && !(weights[first] > 0)) ++first;
    const double origin = centred ? row[first] : 0;
    Doubles totals = 0, moments = 0, squares = 0;
    for (int i : parts<double>(n))
      totals = totals + weights(i), moments = multiply_add(weights(i), row(i) - origin, moments);
    const double total = sum(totals), mean = centred ? sum(moments) / total : 0;
    for (int i : parts<double>(n)) {
      const Doubles deviation = row(i) - origin - mean;
      squares = multiply_add(weights(i) * deviation, deviation, squares);
    }
    return sum(squares) / total;
  }
};

}  // namespace JAXMAP_BUILD
