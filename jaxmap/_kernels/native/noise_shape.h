// The search for ρ, or with labels for a random intercept's size, as in
// `_statistics/noise_shape.py`.
//
// The rows become terms that are independent whatever the parameter is. Terms of one kind, such as
// the differences across gaps of one length, share their precision at each node.
#pragma once
#include "nodes.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
class NoiseShapeRung : Shaped {
  static constexpr double kInputRoundings = 4;

  Basis<In> basis;
  const int n, m, most_terms;
  Nodes nodes;
  NodeMatrices hessians;
  // Kind k has the terms from `starts[k]` on. The first kind is the prior's.
  Matrix<double> design, precisions, gram, sides, shifts;
  Row<double> terms, roots, totals, means, slope;
  Row<double> log_volumes, energies, evidence, misfits;
  int *starts, *order, *partner;
  int kinds = 0, units = 0, ends[2] = {};  // the units are pairs of neighbours, or groups
  double heaviest = 1;
  bool is_even = false;

 public:
  static bool suits(Known) { return true; }

  NoiseShapeRung(Known shape, Arena& arena)
      : Shaped(shape),
        basis(shape, arena),
        n(shape.n),
        m(basis.m),
        most_terms(m + 2 * n),
        nodes(sizeof(In) == 4 ? 32 : 44, arena),
        hessians(m, nodes.count, arena),
        design(arena.matrix<double>(most_terms, m)),
        precisions(
            arena.matrix<double>(has(shape, kLabels) ? n + 2 : 3 * std::sqrt(n) + 4, nodes.count)),
        gram(arena.matrix<double>(m, m)),
        sides(arena.matrix<double>(m, nodes.count)),
        shifts(arena.matrix<double>(nodes.count, m)) {
    terms = arena.row<double>(most_terms), slope = arena.row<double>(m);
    for (auto row : {&roots, &totals, &means}) *row = arena.row<double>(basis.size);
    for (auto row : {&log_volumes, &energies, &evidence, &misfits})
      *row = arena.row<double>(nodes.count);
    starts = arena.take<int>(2 * n + 3), order = arena.take<int>(n), partner = arena.take<int>(n);
  }

  bool run(const Job& job, Index first, Index last, bool) {
    bool unfinished = false;
    for (Cursor<In> cursor(job, first); cursor.index < last; cursor.advance(job)) {
      const Dataset<In>& data = cursor.data;
      nodes.span(*data[kLower], *data[kUpper]);
      if (basis.adopt(data)) prepare(data);
      const bool is_telling = basis.is_regular && basis.fit(data) && weigh_nodes(data);
      const int status = basis.is_regular || !basis.rows ? answer(data, is_telling) : kUnfinished;
      *data.integer(kStatus) = status, unfinished |= status == kUnfinished;
    }
    return unfinished;
  }

 private:
  // Adds a kind with this many terms, whose precision is a function of the parameter's coordinate.
  template <class Precision>
  INLINE void add_kind(int count, Precision precision) {
    for (int k : parts<double>(nodes.count))
      precisions[kinds].set(k, precision(nodes.coordinates(k), k));
    starts[kinds + 1] = starts[kinds] + count, ++kinds;
  }

  // Sorts the units by a key, and calls `use(key, how many have it)`.
  template <class Key, class Use>
  INLINE void each_run(Key key, Use use) {
    auto before = [&](int a, int b) { return key(a) < key(b) || (key(a) == key(b) && a < b); };
    if (!std::is_sorted(order, order + units, before)) std::sort(order, order + units, before);
    for (int first = 0, last = 0; first < units; first = last) {
      while (last < units && key(order[last]) == key(order[first])) ++last;
      use(key(order[first]), last - first);
    }
  }

  OUTLINE void pair_neighbours() {
    ends[0] = ends[1] = -1, is_even = true;
    for (int i = 0; i < n; ++i) {
      if (roots[i] == 0) continue;
      if (ends[0] < 0)
        ends[0] = i;
      else
        partner[i] = ends[1], order[units++] = i;
      ends[1] = i;
    }
    auto rho = [](Doubles x) { return 1 - 2 / (exponential(x * 2) + 1); };
    add_kind(2 * (basis.rows > 0), [](Doubles, int) { return Doubles(0.5); });
    each_run([&](int i) { return i - partner[i]; },
             [&](int gap, int count) {
               is_even &= gap % 2 == 0;
               add_kind(count, [&](Doubles x, int k) {
                 Doubles phi = 1, power = rho(x);
                 for (int left = gap; left; left /= 2, power = power * power)
                   if (left % 2) phi = phi * power;
                 log_volumes.set(k, log_volumes(k) - logarithm(1 - phi * phi) * (count / 2.0));
                 return (1 + phi) / (1 - phi);
               });
               add_kind(count, [&](Doubles, int k) { return 1 / precisions[kinds - 1](k); });
             });
  }

  OUTLINE void gather_groups(const In* labels) {
    totals.fill(n, 0), heaviest = 0;
    for (int i = 0; i < n; ++i) {
      partner[i] = roots[i] == 0 ? 0 : greater<int>(labels[i], 0);
      heaviest = greater(heaviest, totals.entries[partner[i]] += basis.metric[i]);
    }
    for (int i = 0; i < n; ++i)
      if (totals[i] > 0) order[units++] = i;
    heaviest = heaviest > 0 ? heaviest : 1;
    add_kind(n, [](Doubles, int) { return Doubles(1); });
    each_run([&](int i) { return totals[i]; },
             [&](double total, int count) {
               add_kind(count, [&](Doubles x, int k) {
                 const Doubles share = 1 / (1 + (exponential(x) - 1) * (total / heaviest));
                 log_volumes.set(k, log_volumes(k) + logarithm(share) * (count / 2.0));
                 return share;
               });
             });
  }

  // Writes the `terms` of one of the basis's vectors.
  OUTLINE void split(Row<double> vector) {
    double* out = terms.entries;
    for (int j = basis.tail; j < basis.size; ++j) *out++ = vector[j] * roots[j];
    if (has(shape, kLabels)) {
      for (int u = 0; u < units; ++u) means.put(order[u], 0);
      for (int i = 0; i < n; ++i)
        if (roots[i] != 0) means.entries[partner[i]] += basis.metric[i] * vector[i];
      for (int u = 0; u < units; ++u) {
        const double total = totals[order[u]], mean = means.entries[order[u]] /= total;
        out[n + u] = mean * square_root(total);
      }
      for (int i = 0; i < n; ++i)
        out[i] = roots[i] == 0 ? 0 : roots[i] * (vector[i] - means[partner[i]]);
      return;
    }
    for (int i : parts<double>(n)) means.set(i, vector(i) * roots(i) * 0.5);
    for (const int end : ends) *out++ = 2 * means[end];
    for (int kind = 2, u = 0; kind < kinds; kind += 2) {
      const int count = starts[kind + 1] - starts[kind];
      for (int k = 0; k < count; ++k, ++u) {
        const double own = means[order[u]], last = means[partner[order[u]]];
        out[k] = own - last, out[count + k] = own + last;
      }
      out += 2 * count;
    }
  }

  OUTLINE void prepare(const Dataset<In>& data) {
    for (int k : parts<double>(basis.size)) roots.set(k, square_root(basis.metric(k)));
    log_volumes.fill(nodes.count, 0), kinds = units = starts[0] = 0;
    add_kind(m, [](Doubles, int) { return Doubles(1); });
    has(shape, kLabels) ? gather_groups(data[kLabels]) : pair_neighbours();
    if (!basis.is_regular) return;
    for (int t = 0; t < starts[kinds]; ++t) design[t].fill(m, 0);
    for (int j = 0; j < m; ++j) {
      split(basis.columns[j]);
      for (int t = 0; t < starts[kinds]; ++t) design[t].put(j, terms[t]);
    }
    hessians.clear();
    for (int kind = 0; kind < kinds; ++kind) {
      const Matrix<double> own = rows_of(kind);
      multiply(gram, Into::kReplace, transposed(own), own, m, starts[kind + 1] - starts[kind], m,
               true);
      hessians.add(precisions[kind], [&](int i, int j) { return gram[j][i]; });
    }
    hessians.factorise(log_volumes);
  }

  INLINE Matrix<double> rows_of(int kind) const {
    return {design[starts[kind]].entries, design.stride};
  }

  // Finds the evidence at each node, and the step to its fit. False if y says nothing of the noise.
  OUTLINE bool weigh_nodes(const Dataset<In>& data) {
    const double rounding = kInputRoundings * Digits<In>::kRoundoff;
    if (!(basis.energy(basis.residual) > rounding * rounding * basis.y_squares)) return false;
    split(basis.residual), energies.fill(nodes.count, 0);
    for (int j = 0; j < m; ++j) sides[j].fill(nodes.count, 0);
    for (int kind = 0; kind < kinds; ++kind) {
      const double* const own = terms.entries + starts[kind];
      const int count = starts[kind + 1] - starts[kind];
      combine(slope, Into::kReplace, own, 1, rows_of(kind), count, m);
      Doubles squares = 0;
      for (int t : parts<double>(count)) {
        const Doubles part = load<double>(own + t, count - t);
        squares = multiply_add(part, part, squares);
      }
      for (int k : parts<double>(nodes.count)) {
        const Doubles precision = precisions[kind](k);
        energies.set(k, multiply_add(precision, sum(squares), energies(k)));
        for (int j = 0; j < m; ++j) sides[j].set(k, multiply_add(precision, slope[j], sides[j](k)));
      }
    }
    hessians.solve(sides, energies);
    const double sigma = *data[has(shape, kSigma) ? kSigma : kNoise];
    const double dof = has(shape, kSigma) ? *data[kSigmaDof] : __builtin_inf();
    for (int k : parts<double>(nodes.count)) {
      misfits.set(k, is_finite(dof) ? logarithm(energies(k) + dof * sigma * sigma) *
                                          (dof + basis.rows - basis.flats)
                                    : energies(k) / (sigma * sigma));
      evidence.set(k, log_volumes(k) - misfits(k) * 0.5);
    }
    for (int k = 0; k < nodes.count; ++k)
      if (!(energies[k] > 0 && is_finite(energies[k] + evidence[k]))) return false;
    const double most = *std::max_element(evidence.entries, evidence.entries + nodes.count);
    for (int k : parts<double>(nodes.count)) evidence.set(k, evidence(k) - most);
    return true;
  }

  // `optimality`, `sums`, `slope` and `coef` are the fields of a `Nuisance`.
  OUTLINE int answer(const Dataset<In>& data, bool is_telling) {
    if (!is_telling) evidence.fill(nodes.count, 0);
    const bool has_groups = has(shape, kLabels);
    double top = nodes.maximum(evidence);
    if (!has_groups) top = nodes.inside(is_even ? magnitude(top) : top, is_even);
    if (has_groups && top > nodes.coordinates[nodes.count - 1]) return kUnfinished;
    *data[kSigmaFound] = has_groups ? std::expm1(top) / heaviest : std::tanh(top);
    if (has(shape, kCoef)) write_nodes(data, is_telling), *data[kOptimality] = top;
    return has_groups || magnitude(top) < *data[kUpper] ? kConverged : kIllConditioned;
  }

  OUTLINE void write_nodes(const Dataset<In>& data, bool is_telling) {
    const Matrix<double> to_coef = {basis.columns.entries + basis.tail, basis.columns.stride};
    if (is_telling) multiply(shifts, Into::kReplace, transposed(sides), to_coef, nodes.count, m, m);
    for (int k = 0; k < nodes.count; ++k) {
      In* const out = data[kCoef] + Index(k) * (p + 1);
      data[kSums][k] = evidence[k], data[kSlope][k] = 0, std::fill_n(out, p + 1, In(0));
      if (!is_telling) continue;
      data[kSlope][k] = misfits[k] - misfits[nodes.count - 1];
      std::copy_n(shifts[k].entries, p, out);
      if (shape.fit_intercept) out[p] = shifts[k][p] - inner(shifts[k], basis.mean, m);
    }
  }
};

}  // namespace JAXMAP_BUILD
