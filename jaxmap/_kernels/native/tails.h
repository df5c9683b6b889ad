// Tails of F and quantiles of t on a CPU, with a test in each lane. The method is that of
// `_model/distributions.py`, except that each lane stops once it has the input's digits.
//
// A dataset's X is a row of statistics or levels, and its y and `loc` are the degrees of freedom of
// the noise and of the numerator.
#pragma once
#include "likelihood.h"

namespace JAXMAP_BUILD {

// log(x) to a few roundings, for a positive x that is not subnormal.
INLINE Doubles logarithm(Doubles x) {
  using Bits = VectorOf<unsigned long long, kLanes<double>>::Aligned;
  constexpr unsigned long long kRootHalf = 0x3fe6a09e667f3bcd, kOne = 0x3ff0000000000000;
  // x is 2^power times a number between √½ and √2.
  const Bits moved = Bits(x.value) + (kOne - kRootHalf);
  const Doubles power = Doubles::of(Native<double>(moved >> 52 | 0x433ull << 52)) - (0x1p52 + 1023);
  const Doubles near_1 = Doubles::of(Native<double>((moved << 12 >> 12) + kRootHalf));
  const Doubles ratio = (near_1 - 1) / (near_1 + 1);
  Doubles series = 0;
  UNROLL
  for (int k = 21; k > 0; k -= 2) series = multiply_add(series, ratio * ratio, 2.0 / k);
  return multiply_add(power, 0.6931471805599453, series * ratio);
}

INLINE Doubles log_one_plus(Doubles x) {
  const Doubles sum = 1 + x;
  return logarithm(sum) + (x - (sum - 1)) / sum;
}

// What Stirling's series adds to (x − ½) log x − x + log √2π, for x ≥ 16.
INLINE Doubles stirling(Doubles x) {
  const Doubles inverse = 1 / x;
  constexpr double kTerms[] = {1.0 / 1188, -1.0 / 1680, 1.0 / 1260, -1.0 / 360, 1.0 / 12};
  Doubles series = 0;
  for (const double term : kTerms) series = multiply_add(series, inverse * inverse, term);
  return series * inverse;
}

// log(1 / (B(a, b) aᵇ)), without cancelling when a is large.
OUTLINE Doubles log_beta_factor(Doubles a, Doubles b) {
  constexpr int kShift = 16;
  constexpr double kLogRootTwoPi = 0.9189385332046728;
  Doubles rising_a = 1, rising_b = 1, rising_sum = 1;
  for (int k = 0; k < kShift; ++k)
    rising_a = rising_a * (a + k), rising_b = rising_b * (b + k),
    rising_sum = rising_sum * (a + b + k);
  const Doubles far_a = a + kShift, far_b = b + kShift;
  return (far_a + b - 0.5) * log_one_plus(b / far_a) + b * log_one_plus(kShift / a) +
         logarithm(rising_a / rising_sum * rising_b) - (far_b - 0.5) * logarithm(far_b) +
         (kShift - kLogRootTwoPi) + stirling(far_a + b) - stirling(far_a) - stirling(far_b);
}

// xᵃ yᵇ / (B(a, b) I_x(a, b)) for y = 1 − x, as in DiDonato and Morris (1992).
INLINE Doubles beta_fraction(Doubles a, Doubles b, Doubles x, Doubles y, Doubles tolerance) {
  constexpr int kMostTerms = 4000, kTermsPerTest = 4;
  const Doubles lead = a * y - b * x + 1;
  Doubles share = 1 / (a + 1), value = a * share * lead, top = 1, bottom = 0, result = value;
  auto settled = lead != lead;
  for (int first = 1; first < kMostTerms && any(!settled); first += kTermsPerTest) {
    Doubles next_top = value, next_bottom = 1;
    UNROLL
    for (int k = 0; k < kTermsPerTest; ++k) {
      const double m = first + k;
      const Doubles next_share = 1 / (a + (2 * m + 1)), middle = m * (b - m) * x * share;
      const Doubles below = m + middle + (a + m) * next_share * (lead + m * (1 + y));
      const Doubles above = (a + (m - 1)) * share * ((a + b + (m - 1)) * x) * middle;
      const Doubles new_top = multiply_add(below, next_top, above * top);
      const Doubles new_bottom = multiply_add(below, next_bottom, above * bottom);
      top = next_top, bottom = next_bottom, next_top = new_top, next_bottom = new_bottom;
      share = next_share;
    }
    const Doubles unit = 1 / next_bottom;
    top = top * unit, bottom = bottom * unit, value = next_top * unit;
    // A lane keeps its own answer, so that its neighbours change no digit of it.
    result = where(settled, result, value);
    settled = settled | !(magnitude(top - value * bottom) > tolerance * magnitude(top));
  }
  return result;
}

template <class In, bool kQuantile>
struct Tails : Shaped {
  static constexpr int kCount = kLanes<double>;
  static constexpr double kLargestDof = 1e15, kTolerance = sizeof(In) == 4 ? 2e-8 : 2e-15;
  static constexpr double kComplementTolerance = sizeof(In) == 4 ? 2e-11 : kTolerance;
  static constexpr double kFurther = 5, kFurtherOdds = 0.2;
  static constexpr int kMostSteps = 100;

  // Half the degrees of freedom, and what was found for the last tests.
  Doubles a = 0, b = 0, log_beta = 0, known_values = 0, answers = 0;

  static bool suits(Known) { return true; }
  Tails(Known shape, Arena&) : Shaped(shape) {}

  bool run(const Job& job, Index first, Index last, bool) {
    double values[kCount] = {}, dofs[kCount] = {}, numerator_dofs[kCount] = {};
    In* places[kCount];
    int size = 0;
    auto flush = [&] {
      auto lanes = [&](const double* entries) { return load<double>(entries, size); };
      solve(lanes(values), lanes(dofs), lanes(numerator_dofs));
      for (int k = 0; k < size; ++k) *places[k] = answers.value[k];
      size = 0;
    };
    for (Cursor<In> cursor(job, first); cursor.index < last; cursor.advance(job))
      for (int j = 0; j < p; ++j) {
        const Dataset<In>& data = cursor.data;
        values[size] = data[kX][j], dofs[size] = *data[kY], numerator_dofs[size] = *data[kLoc];
        places[size] = data[kCoef] + j;
        if (++size == kCount) flush();
      }
    if (size) flush();
    return false;
  }

 private:
  OUTLINE void solve(Doubles values, Doubles dof, Doubles numerator_dof) {
    const auto defined = (dof > 0) & (numerator_dof > 0) & (values >= 0);
    const auto inside = defined & (values > 0) & (values < (kQuantile ? 1 : __builtin_inf()));
    const Doubles new_a = where(defined, -maximum(-dof, -kLargestDof), 1) * 0.5;
    const Doubles new_b = where(defined, numerator_dof, 1) * 0.5;
    const bool known = !any((new_a != a) | (new_b != b));
    if (!known) a = new_a, b = new_b, log_beta = log_beta_factor(a, b);
    if (known && !any(!defined | (values != known_values))) return;
    known_values = where(defined, values, -1);
    const Doubles nan = __builtin_nan(""), usable = where(inside, values, 0.5);
    if constexpr (kQuantile)
      answers = where(inside, quantile(usable), nan);
    else
      answers = where(inside, log_tail(usable).value,
                      where(defined, where(values > 0, Doubles(-__builtin_inf()), 0), nan));
  }

  struct LogTail {
    Doubles value, log_density;  // the density is that of log F
  };

  OUTLINE LogTail log_tail(Doubles statistic) const {
    const Doubles half_chi = -maximum(-maximum(b * statistic, 1e-290), -1e290), odds = half_chi / a;
    const Doubles front = b * logarithm(half_chi) - (a + b) * log_one_plus(odds) + log_beta;
    // The fraction converges on one side of the mean, so the other side takes the complement.
    auto direct = odds * (a + 1) > b + 1;
    // It is slowest near the divide. For floats the complement has digits to go well past that.
    if (sizeof(In) == 4) direct = direct & ((half_chi > b + kFurther) | (odds > kFurtherOdds));
    const Doubles tolerance = where(direct, Doubles(kTolerance), kComplementTolerance);
    const Doubles x = 1 / (1 + odds), y = odds * x;
    const Doubles part =
        front - logarithm(beta_fraction(where(direct, a, b), where(direct, b, a),
                                        where(direct, x, y), where(direct, y, x), tolerance));
    return {where(direct, part, log_one_plus(-exponential(where(direct, -1, part)))), front};
  }

  // The log tail is concave in log t², so Newton's method is safe.
  INLINE Doubles quantile(Doubles level) const {
    const Doubles wanted = log_one_plus(-level);
    Doubles log_square = logarithm(maximum(-2 * wanted, 1e-290));
    auto settled = level != level;
    for (int k = 0; k < kMostSteps && any(!settled); ++k) {
      const LogTail tail = log_tail(exponential(log_square));
      const Doubles step = (tail.value - wanted) * exponential(tail.value - tail.log_density);
      log_square = where(settled, log_square, log_square + step);
      settled = settled | (step * step < kTolerance);
    }
    return exponential(log_square * 0.5);
  }
};

template <class In, class Real>
using TailRung = Tails<In, false>;
template <class In, class Real>
using QuantileRung = Tails<In, true>;

}  // namespace JAXMAP_BUILD
