// Copies a matrix whose columns are contiguous, such as a piece of `Y.T`, into one whose rows are.
#pragma once
#include <algorithm>
#include <cstring>

#include "job.h"

namespace jaxmap {

// `stride` counts the entries from one column to the next.
template <class Entry>
void transpose(const Entry* from, Index stride, Entry* to, Index rows, Index columns) {
  typedef Entry Vector __attribute__((vector_size(16), aligned(1), may_alias));
  constexpr Index kSide = sizeof(Vector) / sizeof(Entry);
  // A band of columns fills a cache line of each row.
  constexpr Index kBand = 4 * kSide;
  const Index whole_rows = rows - rows % kSide, whole_columns = columns - columns % kSide;
  for (Index band = 0; band < whole_columns; band += kBand)
    for (Index i = 0; i < whole_rows; i += kSide)
      for (Index j = band; j < std::min(band + kBand, whole_columns); j += kSide) {
        const auto in = [&](Index k) { return *(const Vector*)(from + (j + k) * stride + i); };
        const auto out = [&](Index k, Vector v) { *(Vector*)(to + (i + k) * columns + j) = v; };
        // Each column is too short a run for the processor to fetch the next band by itself.
        if (j + kBand < whole_columns)
          __builtin_prefetch(from + (j + kBand + i / kSide % kSide) * stride + i);
        const Vector a = in(0), b = in(1);
        if constexpr (kSide == 2) {
          out(0, Vector{a[0], b[0]}), out(1, Vector{a[1], b[1]});
        } else {
          const Vector c = in(2), d = in(3);
          const Vector e = {a[0], b[0], a[1], b[1]}, f = {c[0], d[0], c[1], d[1]};
          const Vector g = {a[2], b[2], a[3], b[3]}, h = {c[2], d[2], c[3], d[3]};
          out(0, Vector{e[0], e[1], f[0], f[1]}), out(1, Vector{e[2], e[3], f[2], f[3]});
          out(2, Vector{g[0], g[1], h[0], h[1]}), out(3, Vector{g[2], g[3], h[2], h[3]});
        }
      }
  for (Index j = 0; j < columns; ++j)
    for (Index i = j < whole_columns ? whole_rows : 0; i < rows; ++i)
      to[i * columns + j] = from[j * stride + i];
}

}  // namespace jaxmap
