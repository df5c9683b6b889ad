// The maximum of a polynomial through Chebyshev's nodes, as in `_statistics/nuisance.py`.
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
  static constexpr double kFaint = 1e-7, kLevelSlope = 1;

  Matrix<double> to_grid, differences;  // from the values at the nodes, as rows
  Row<double> signs, grid, on_grid, derivative, next;
  double low = 0, high = 0, step = 0;

 public:
  const int count;
  Row<double> coordinates;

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
      grid.put(g, g + 1 < kGrid ? low + step * g : high), interpolation(next, grid[g]);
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

  OUTLINE double maximum(Row<double> values) {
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
    return std::clamp(grid[best] + move, low, high);
  }

  // For a maximum on an edge at which the log density has levelled off, the density's mean.
  OUTLINE double inside(double top, bool is_even) const {
    const int end = top > 0 ? kGrid - 1 : 0, before = top > 0 ? end - 1 : 1;
    if ((low < top && top < high) || on_grid[end] - on_grid[before] >= kLevelSlope * step)
      return top;
    double total = 0, moment = 0;
    for (int g = 0; g < kGrid; ++g) {
      const double mass = std::exp(on_grid[g] - on_grid[end]);
      total += mass, moment += mass * (is_even ? magnitude(grid[g]) : grid[g]);
    }
    return moment / total;
  }
};

}  // namespace JAXMAP_BUILD
