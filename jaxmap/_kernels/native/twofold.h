// The unevaluated sum of two doubles, which has about 32 digits (Dekker 1971).
// It has no infinities, and it needs a compiler that fuses no product on its own.
#pragma once
#include "lanes.h"

namespace JAXMAP_BUILD {

// V is double, or Lanes<double>.
template <class V>
struct Twofold {
  V high, low;

  Twofold() = default;
  INLINE Twofold(V high, V low) : high(high), low(low) {}
  INLINE Twofold(double value) : high(value), low(0) {}
  template <class = void>
  INLINE Twofold(V value) : high(value), low(0) {}
  template <class = void>
  INLINE Twofold(const Twofold<double>& value) : high(value.high), low(value.low) {}

  static INLINE Twofold normalised(V large, V small) {
    const V sum = large + small;
    return {sum, small - (sum - large)};
  }

  friend INLINE Twofold operator-(Twofold a) { return {-a.high, -a.low}; }
  // The error is relative to the operands and not to their sum, as in a plain float's dot product.
  friend INLINE Twofold operator+(Twofold a, Twofold b) {
    const V sum = a.high + b.high, b_as_used = sum - a.high;
    const V lost = (a.high - (sum - b_as_used)) + (b.high - b_as_used);
    return normalised(sum, lost + (a.low + b.low));
  }
  friend INLINE Twofold operator-(Twofold a, Twofold b) { return a + -b; }
  friend INLINE Twofold operator*(Twofold a, Twofold b) {
    const V product = a.high * b.high, lost = fused(a.high, b.high, -product);
    return normalised(product, fused(a.high, b.low, fused(a.low, b.high, lost)));
  }
  friend INLINE Twofold operator/(Twofold a, Twofold b) {
    const V quotient = a.high / b.high;
    return normalised(quotient, (a - b * Twofold(quotient)).high / b.high);
  }
  friend INLINE Twofold multiply_add(Twofold a, Twofold b, Twofold c) { return a * b + c; }
  friend INLINE Twofold where(Mask<double> m, Twofold a, Twofold b) {
    return {where(m, a.high, b.high), where(m, a.low, b.low)};
  }
};

template <int kFlip>
INLINE Twofold<Lanes<double>> exchange(Twofold<Lanes<double>> lanes) {
  return {exchange<kFlip>(lanes.high), exchange<kFlip>(lanes.low)};
}
INLINE Twofold<double> first_lane(Twofold<Lanes<double>> lanes) {
  return {first_lane(lanes.high), first_lane(lanes.low)};
}

// The nearest plain float, which is enough for comparisons, scale factors and error bounds.
template <class V>
INLINE V rough(V value) {
  return value;
}
template <class V>
INLINE V rough(Twofold<V> value) {
  return value.high;
}

}  // namespace JAXMAP_BUILD
