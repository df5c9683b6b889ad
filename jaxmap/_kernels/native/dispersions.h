// What a dataset of counts says of its dispersion, as `_counts` in `_statistics/pooling.py` has it.
//
// `init` and `parameter` are the coefficients and the intercept of the pilot fit.
#pragma once
#include "nodes.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
class DispersionsRung : Shaped {
  static constexpr int kNodes = 14;

  Basis<In> basis;
  NodeMatrices hessians;
  Row<double> sizes, evidence, curvatures;  // the first are one over the dispersions
  bool has_sizes = false;

 public:
  static bool suits(Known) { return true; }

  DispersionsRung(Known shape, Arena& arena)
      : Shaped(shape), basis(shape, arena), hessians(basis.m, kNodes, arena) {
    for (auto row : {&sizes, &evidence, &curvatures}) *row = arena.row<double>(kNodes);
  }

  bool run(const Job& job, Index first, Index last, bool) {
    bool unfinished = false;
    for (Cursor<In> cursor(job, first); cursor.index < last; cursor.advance(job)) {
      const Dataset<In>& data = cursor.data;
      if (!has_sizes) sizes.fill(kNodes, 1);
      for (int k = 0; k < kNodes && !has_sizes; ++k)
        sizes.put(k, std::exp(-chebyshev_node(k, kNodes, *data[kLower], *data[kUpper])));
      has_sizes = true, basis.adopt(data);
      const bool done = basis.is_regular && weigh_nodes(data);
      *data.integer(kStatus) = done ? kConverged : kUnfinished, unfinished |= !done;
    }
    return unfinished;
  }

 private:
  OUTLINE bool weigh_nodes(const Dataset<In>& data) {
    double counted = 0, expected = 0, squares = 0, misfit = 0;
    hessians.clear(), evidence.fill(kNodes, 0);
    for (int i = 0; i < basis.n; ++i) {
      const double weight = basis.metric[i], y = data[kY][i];
      if (weight == 0) continue;
      double predictor = *data[kParameter];
      if (has(shape, kOffset)) predictor += data[kOffset][i];
      for (int j = 0; j < p; ++j) predictor += double(data[kX][Index(i) * p + j]) * data[kInit][j];
      const double mean = std::exp(predictor);
      if (!(y >= 0 && y + mean < 1e15)) return false;
      counted += y, expected += weight * mean, squares += weight * mean * mean;
      misfit += weight * (y - mean) * (y - mean);
      for (int k : parts<double>(kNodes)) {
        const Doubles extra = mean / sizes(k),
                      coefficient = y > 0 ? log_beta_factor(sizes(k), y) : 0;
        evidence.set(k,
                     evidence(k) + weight * (coefficient - (sizes(k) + y) * log_one_plus(extra)));
        curvatures.set(k, weight * mean / (1 + extra));
      }
      hessians.add(curvatures,
                   [&](int a, int b) { return basis.columns[a][i] * basis.columns[b][i]; });
    }
    hessians.factorise(evidence);
    const double most = *std::max_element(evidence.entries, evidence.entries + kNodes);
    bool finite = expected > 0 && squares > 0;
    for (int k = 0; k < kNodes; ++k)
      data[kCoef][k] = counted > 0 ? evidence[k] - most : 0, finite &= is_finite(evidence[k]);
    const double excess = misfit * basis.total / (basis.rows - basis.m) - expected;
    data[kSums][0] = std::log(expected / basis.total);
    data[kSums][1] = counted > 0 ? std::log(std::clamp(excess / squares, 0.01, 10.0)) : 0;
    data[kSums][2] = counted > 0;
    return finite;
  }
};

}  // namespace JAXMAP_BUILD
