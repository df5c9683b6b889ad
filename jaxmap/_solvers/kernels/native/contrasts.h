// Effects, standard errors and Wald's statistic on a CPU, from the root of a posterior's
// covariance.
//
// A dataset's X is its contrasts, and its y and `loc` are its mean in two floats. Its weight is 0
// if some variance is infinite. Those, and contrasts that depend on each other, are left
// unfinished.
#pragma once
#include "dataset.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
class ContrastsRung : Shaped {
  // A contrast must have this share of its variance apart from those before it.
  static constexpr double kLeastShare = 1e-6;

  const int q, width;
  double *along, *lower, *errors, *whitened;
  Dataset<In> known = {};
  bool is_regular = false;

 public:
  static bool suits(Known) { return true; }

  ContrastsRung(Known shape, Arena& arena)
      : Shaped(shape), q(shape.n), width(rounded_up(p, kLanes<double>)) {
    along = arena.take<double>(Index(q) * width);
    lower = arena.take<double>(has(shape, kSums) ? Index(q) * q : 0);
    errors = arena.take<double>(q), whitened = arena.take<double>(q);
  }

  bool run(const Job& job, Index first, Index last, bool) {
    bool unfinished = false;
    for (Cursor<In> cursor(job, first); cursor.index < last; cursor.advance(job)) {
      const Dataset<In>& data = cursor.data;
      if (data[kX] != known[kX] || data[kDirections] != known[kDirections])
        known = data, is_regular = factorise(data) && *data[kWeights] > 0;
      *data.integer(kStatus) = is_regular ? kConverged : kUnfinished;
      unfinished |= !is_regular;
      test(data);
    }
    return unfinished;
  }

 private:
  INLINE double product(const In* row, const In* high, const In* low) const {
    Lanes<double> total = 0;
    for (int j : parts<double>(p)) {
      const auto value = load<double>(high + j, p - j) + load<double>(low + j, p - j);
      total = multiply_add(load<double>(row + j, p - j), value, total);
    }
    return sum(total);
  }

  INLINE double inner(int a, int b) const {
    Lanes<double> total = 0;
    for (int j : parts<double>(p))
      total = multiply_add(load<double>(along + Index(a) * width + j, p - j),
                           load<double>(along + Index(b) * width + j, p - j), total);
    return sum(total);
  }

  // Finds the standard errors, and by Gram and Schmidt a root of the contrasts' covariance.
  bool factorise(const Dataset<In>& data) {
    bool regular = true;
    for (int i = 0; i < q; ++i) {
      double* const own = along + Index(i) * width;
      for (Index k = 0; k < p; ++k)
        own[k] = product(data[kX] + Index(i) * p, data[kDirections] + k * p,
                         data[kDirectionsLow] + k * p);
      const double variance = inner(i, i);
      errors[i] = square_root(variance);
      regular &= variance < Digits<double>::kRange && variance * Digits<double>::kRange > 1;
      if (!has(shape, kSums)) continue;
      double* const row = lower + Index(i) * q;
      for (int before = 0; before < i; ++before) {
        row[before] = inner(i, before);
        for (int k = 0; k < p; ++k) own[k] -= row[before] * along[Index(before) * width + k];
      }
      const double left = inner(i, i);
      regular &= left > kLeastShare * variance;
      row[i] = 1 / square_root(left);
      for (int k = 0; k < p; ++k) own[k] *= row[i];
    }
    return regular;
  }

  INLINE void test(const Dataset<In>& data) {
    double wald = 0;
    for (int i = 0; i < q; ++i) {
      double effect = product(data[kX] + Index(i) * p, data[kY], data[kLoc]);
      data[kCoef][i] = effect, data[kStd][i] = errors[i];
      if (!has(shape, kSums)) continue;
      const double* const row = lower + Index(i) * q;
      for (int before = 0; before < i; ++before) effect -= row[before] * whitened[before];
      whitened[i] = effect * row[i], wald += whitened[i] * whitened[i];
    }
    if (has(shape, kSums)) data[kSums][0] = wald, data[kSums][1] = q;
  }
};

}  // namespace JAXMAP_BUILD
