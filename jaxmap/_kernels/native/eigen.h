// The eigenvalues and eigenvectors of a symmetric matrix, in doubles: Householder reflections make
// it tridiagonal, and QR steps with Wilkinson's shift make that diagonal.
#pragma once
#include "products.h"

namespace JAXMAP_BUILD {

struct Eigen {
  using Doubles = Lanes<double>;
  static constexpr int kMostStepsPerValue = 30;

  const int size;
  Matrix<double> matrix;   // the caller fills this, and `decompose` spoils it
  Matrix<double> vectors;  // one a row
  Row<double> values;

  INLINE Eigen(Arena& arena, int size)
      : size(size),
        matrix(arena.matrix<double>(size, size)),
        vectors(arena.matrix<double>(size, size)),
        values(arena.row<double>(size)),
        couplings(arena.row<double>(size)),
        normal(arena.row<double>(size)),
        image(arena.row<double>(size)) {}

  // Returns whether it converged.
  OUTLINE bool decompose() {
    values.fill(size, 0);
    for (int i = 0; i < size; ++i)
      for (int j : parts<double>(size))
        vectors[i].set(j, where(indices<double>(j) == i, Doubles(1), 0));
    double negligible = 0;
    for (int k = 0; k < size; ++k) {
      values.put(k, matrix[k][k]);
      couplings.put(k, k + 1 < size ? reflect(k) : 0);
      negligible = greater(negligible, Digits<double>::kRoundoff * magnitude(values[k]));
    }
    int steps = 0;
    for (int last = size - 1; last > 0;) {
      int first = last;
      while (first > 0 && magnitude(couplings[first - 1]) > negligible) --first;
      if (first == last)
        --last;
      else if (++steps > kMostStepsPerValue * size)
        return false;
      else
        chase(first, last);
    }
    return true;
  }

 private:
  Row<double> couplings;  // entry k is beside the diagonal, between k and k + 1
  Row<double> normal, image;

  // Clears row and column k beyond entry k + 1, and returns that entry.
  INLINE double reflect(int k) {
    for (int j : parts<double>(size)) normal.set(j, where(indices<double>(j) > k, matrix[k](j), 0));
    const double head = normal[k + 1], length = norm<double>(size, normal);
    if (!(length > 1 / Digits<float>::kHuge)) return 0;
    const double coupling = head > 0 ? -length : length,
                 weight = 1 / (length * length - head * coupling);
    normal.put(k + 1, head - coupling);
    auto times_normal = [&](Matrix<double> rows) {
      combine(image, Into::kReplace, normal.from(k + 1), {rows[k + 1].entries, rows.stride},
              size - k - 1, size);
    };
    times_normal(matrix);
    Doubles overlaps = 0;
    for (int j : parts<double>(size)) overlaps = multiply_add(image(j), normal(j), overlaps);
    const double along = sum(overlaps) * weight / 2;
    for (int j : parts<double>(size)) image.set(j, (image(j) - along * normal(j)) * weight);
    for (int i = k + 1; i < size; ++i) {
      const Doubles own_normal = normal[i], own_image = image[i];
      for (int j : parts<double>(size))
        matrix[i].set(j, matrix[i](j) - own_normal * image(j) - own_image * normal(j));
    }
    times_normal(vectors);
    for (int i = k + 1; i < size; ++i) {
      const Doubles share = normal[i] * weight;
      for (int j : parts<double>(size)) vectors[i].set(j, vectors[i](j) - share * image(j));
    }
    return coupling;
  }

  // One step on the block from `first` to `last`: rotations chase a bulge down the diagonal.
  INLINE void chase(int first, int last) {
    const double half = (values[last - 1] - values[last]) / 2,
                 square = couplings[last - 1] * couplings[last - 1];
    const double root = square_root(half * half + square);
    double kept = values[first] - values[last] + square / (half < 0 ? half - root : half + root);
    double bulge = couplings[first];
    for (int k = first; k < last; ++k) {
      const double length = square_root(kept * kept + bulge * bulge);
      const double cosine = length > 0 ? kept / length : 1, sine = length > 0 ? bulge / length : 0;
      if (k > first) couplings.put(k - 1, length);
      const double turn = (values[k + 1] - values[k]) * sine + 2 * cosine * couplings[k];
      values.put(k, values[k] + sine * turn), values.put(k + 1, values[k + 1] - sine * turn);
      couplings.put(k, kept = cosine * turn - couplings[k]);
      if (k + 1 < last)
        bulge = sine * couplings[k + 1], couplings.put(k + 1, cosine * couplings[k + 1]);
      for (int j : parts<double>(size)) {
        const Doubles upper = vectors[k](j), lower = vectors[k + 1](j);
        vectors[k].set(j, multiply_add(upper, cosine, lower * sine));
        vectors[k + 1].set(j, multiply_add(lower, cosine, upper * -sine));
      }
    }
  }
};

}  // namespace JAXMAP_BUILD
