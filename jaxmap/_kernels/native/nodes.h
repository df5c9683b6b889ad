// A polynomial through Chebyshev's nodes: its maximum, and three points that stand for the density
// of which it is the logarithm. The method is that of `_statistics/nuisance.py`.
#pragma once
#include <algorithm>
#include <cmath>

#include "basis.h"

namespace JAXMAP_BUILD {

INLINE double chebyshev_node(int k, int count, double low, double high) {
  return low + (high - low) / 2 * (1 - std::cos(M_PI * (k + 0.5) / count));
}

class Nodes {
  static constexpr int kGrid = 97, kDerivatives = 5, kNewtonSteps = 3;
  static constexpr double kFaint = 1e-7;

  Matrix<double> to_grid, differences;  // from the values at the nodes, as rows
  Row<double> signs, grid, on_grid, derivative, next;
  double low = 0, high = 0, step = 0;

 public:
  const int count;
  Row<double> coordinates;
  double top = 0, points[3] = {}, weights[3] = {};

  Nodes(int count, Arena& arena)
      : to_grid(arena.matrix<double>(count, kGrid)),
        differences(arena.matrix<double>(count, count)),
        count(count) {
    for (auto row : {&signs, &derivative, &next, &coordinates}) *row = arena.row<double>(count);
    for (auto row : {&grid, &on_grid}) *row = arena.row<double>(kGrid);
  }

  OUTLINE void span(double from, double to) {
    if (step) return;
    low = from, high = to, step = (high - low) / (kGrid - 1);
    signs.fill(count, 0), coordinates.fill(count, 0), grid.fill(kGrid, 0);
    for (int k = 0; k < count; ++k) {
      coordinates.put(k, chebyshev_node(k, count, low, high));
      signs.put(k, std::sin(M_PI * (k + 0.5) / count) * (k % 2 ? -1 : 1));
      to_grid[k].fill(kGrid, 0), differences[k].fill(count, 0);
    }
    for (int g = 0; g < kGrid; ++g) {
      grid.put(g, low + (high - low) * g / (kGrid - 1)), interpolation(next, grid[g]);
      for (int k = 0; k < count; ++k) to_grid[k].put(g, next[k]);
    }
    for (int i = 0; i < count; ++i)
      for (int k = 0; k < count; ++k) {
        if (k == i) continue;
        differences[k].put(i, signs[k] / signs[i] / (coordinates[i] - coordinates[k]));
        differences[i].entries[i] -= differences[k][i];
      }
  }

  // Each node's weight in the polynomial at this point.
  INLINE void interpolation(Row<double> shares, double point) const {
    Doubles total = 0;
    for (int k : parts<double>(count)) {
      const Doubles gap = point - coordinates(k);
      shares.set(k, signs(k) / where(gap == 0, Digits<double>::kRoundoff, gap));
      total = total + shares(k);
    }
    const double unit = 1 / sum(total);
    for (int k : parts<double>(count)) shares.set(k, shares(k) * unit);
  }

  // Finds `top`, and returns the curvature there.
  OUTLINE double maximise(Row<double> values) {
    combine(on_grid, Into::kReplace, values, to_grid, count, kGrid);
    int best = 0;
    for (int g = 0; g < kGrid; ++g) {
      on_grid.entries[g] -= kFaint * (magnitude(grid[g]) - grid[g] / 10);
      if (on_grid[g] > on_grid[best]) best = g;
    }
    double terms[kDerivatives] = {}, move = 0;
    for (int order = 1; order < kDerivatives; ++order) {
      combine(next, Into::kReplace, order > 1 ? derivative : values, differences, count, count);
      std::swap(next, derivative);
      for (int k = 0; k < count; ++k) terms[order] += derivative[k] * to_grid[k][best];
    }
    auto at_move = [&](int order) {
      double value = 0;
      for (int k = kDerivatives; k-- > order;) value = terms[k] + value * move / (k - order + 1);
      return value;
    };
    for (int turn = 0; turn < kNewtonSteps && terms[2] < -kFaint; ++turn)
      move = std::clamp(move - at_move(1) / lesser(at_move(2), terms[2] / 4), -step, step);
    top = std::clamp(grid[best] + move, low, high);
    return at_move(2);
  }

  // Finds `points` and `weights`. An even density is folded onto the positive side.
  OUTLINE void integrate(Row<double> log_density, double curvature, bool is_even) {
    double mean = top, variance = -1 / curvature, skew = 0, kurtosis = 3;
    if (!(curvature * step * step < -1)) {
      combine(on_grid, Into::kReplace, log_density, to_grid, count, kGrid);
      const double most = *std::max_element(on_grid.entries, on_grid.entries + kGrid);
      Doubles total = 0, moments[3] = {0, 0, 0};
      for (int g : parts<double>(kGrid)) {
        const Doubles place = indices<double>(g), mass = exponential(on_grid(g) - most);
        Doubles share = where((place == 0) | (place == kGrid - 1), Doubles(0.5), 1);
        if (is_even) share = where(grid(g) > 0, share * 2, where(grid(g) < 0, 0, share));
        on_grid.set(g, where(place < kGrid, share * mass, 0)), total = total + on_grid(g);
      }
      mean = inner(on_grid, grid, kGrid) / sum(total);
      for (int g : parts<double>(kGrid)) {
        Doubles term = on_grid(g) * (grid(g) - mean);
        for (Doubles& moment : moments) term = term * (grid(g) - mean), moment = moment + term;
      }
      variance = greater(sum(moments[0]) / sum(total), step * step / 100);
      skew = sum(moments[1]) / sum(total) / (variance * square_root(variance));
      kurtosis = greater(sum(moments[2]) / sum(total) / (variance * variance), 1 + skew * skew);
    }
    const double reach = square_root(kurtosis - 0.75 * skew * skew);
    const double places[] = {skew / 2 - reach, 0, skew / 2 + reach};
    for (int k = 0; k < 3; ++k) {
      points[k] = std::clamp(mean + square_root(variance) * places[k], low, high);
      if (k != 1) weights[k] = 1 / (2 * reach * magnitude(places[k]));
    }
    weights[1] = greater(1 - weights[0] - weights[2], 0.0);
  }
};

}  // namespace JAXMAP_BUILD
