// Matrix products, in tiles that stay in registers.
#pragma once
#include "row.h"

namespace JAXMAP_BUILD {

// Rounding grows with the length of a sum, so long ones are taken in blocks of this many terms.
constexpr int kBlock = 128;

// The error of a sum of `terms` products, relative to the lengths of the two vectors. Roundings
// usually cancel; the growing part covers repeated values, whose roundings do not.
template <class T, class Bound = double>
INLINE Bound product_error(Index terms, Index block = kBlock) {
  return Bound(Digits<T>::kRoundoff) * (4 + Bound(lesser(terms, block) + terms / block) / 10);
}
// The variance of that error, if the roundings are independent. Each has a variance of about a
// fifth of (roundoff · partial sum)², and the partial sums' squares average a third of the last's.
template <class T, class Bound = double>
INLINE Bound product_variance(Index terms) {
  return Bound(Digits<T>::kRoundoff * Digits<T>::kRoundoff) *
         (2 + Bound(lesser<Index>(terms, kBlock) + terms / kBlock) / 16);
}
// A matrix turns independent errors of deviation 1 into a vector about as long as its Frobenius
// norm. That length varies by the largest eigenvalue, so bounds add this many of those.
constexpr double kTailDeviations = 4;

// A left operand, whose entries are read singly: (i, k) is at `i · row_step + k · term_step`.
template <class T>
struct Factors {
  const T* entries;
  Index row_step, term_step;
};
template <class T>
INLINE Factors<T> as_is(Matrix<T> matrix) {
  return {matrix.entries, matrix.stride, 1};
}
template <class T>
INLINE Factors<T> transposed(Matrix<T> matrix) {
  return {matrix.entries, 1, matrix.stride};
}

// Memory that will be wanted soon. Products fetch it as they go, so that it arrives meanwhile.
struct Upcoming {
  const char* start = nullptr;
  Index done = 0, bytes = 0;

  // About as much as memory delivers during one step of a product.
  static constexpr int kBytesPerStep = 64;
  INLINE Index pace() const { return done < bytes ? kBytesPerStep : 0; }
};

enum class Into { kReplace, kAdd };

// An empty initialiser would have the compiler clear these in memory, not in registers.
template <class P, int kRows, int kColumns>
INLINE void clear(P (&tile)[kRows][kColumns]) {
  UNROLL
  for (int a = 0; a < kRows; ++a) {
    UNROLL
    for (int b = 0; b < kColumns; ++b) tile[a][b] = 0;
  }
}

template <int kRows, int kParts, class T>
INLINE void multiply_tile(Matrix<T> out, Into into, Factors<T> left, Matrix<T> right, int i, int j,
                          int first, int last, Upcoming& upcoming) {
  Part<T> sums[kRows][kParts];
  clear(sums);
  const Index pace = upcoming.pace();
  Index ahead = upcoming.done;
  const T* factors = left.entries + i * left.row_step + first * left.term_step;
  Row<T> row = right[first].from(j);
  for (int k = first; k < last; ++k, factors += left.term_step, row.entries += right.stride) {
    prefetch(upcoming.start, ahead), ahead += pace;
    Part<T> terms[kParts];
    UNROLL
    for (int b = 0; b < kParts; ++b) terms[b] = row(b * kPartSize<T>);
    UNROLL
    for (int a = 0; a < kRows; ++a) {
      const Part<T> factor = factors[a * left.row_step];
      UNROLL
      for (int b = 0; b < kParts; ++b) {
        sums[a][b] = multiply_add(factor, terms[b], sums[a][b]);
      }
    }
  }
  upcoming.done = ahead;
  UNROLL
  for (int a = 0; a < kRows; ++a) {
    UNROLL
    for (int b = 0; b < kParts; ++b) {
      const int at = j + b * kPartSize<T>;
      out[i + a].set(at, into == Into::kAdd ? out[i + a](at) + sums[a][b] : sums[a][b]);
    }
  }
}

// out (height × width) from left (height × depth) times right (depth × width), for depth > 0.
// With `upper`, parts that lie wholly below the diagonal are left out.
template <class T>
OUTLINE void multiply(Matrix<T> out, Into into, Factors<T> left, Matrix<T> right, int height,
                      int depth, int width, bool upper = false, Upcoming* upcoming = nullptr) {
  Upcoming own = upcoming ? *upcoming : Upcoming{reinterpret_cast<const char*>(out.entries)};
  constexpr int kSize = kPartSize<T>, kWidest = kWideTiles && !kIsTwofold<T> ? 3 : 1;
  for (int first = 0; first < depth; first += kBlock, into = Into::kAdd) {
    const int last = lesser(first + kBlock, depth);
    for (int strip = 0, end; strip < width; strip = end) {
      // Two strips of two parts are faster than one of three and one of one.
      const int remaining = (width - strip + kSize - 1) / kSize;
      end = strip + kSize * lesser(remaining == 4 ? 2 : remaining, kWidest);
      const int rows = upper ? lesser(height, end) : height;
      for (int i = 0; i < rows; i += kTileRows) {
        const int j = upper ? greater(strip, i / kSize * kSize) : strip;
        if constexpr (kWidest > 1) {
          if (end - j == 3 * kSize) {
            multiply_tile<kTileRows, 3>(out, into, left, right, i, j, first, last, own);
            continue;
          } else if (end - j == 2 * kSize) {
            multiply_tile<kTileRows, 2>(out, into, left, right, i, j, first, last, own);
            continue;
          } else if (i + kTileRows < rows) {
            multiply_tile<2 * kTileRows, 1>(out, into, left, right, i, j, first, last, own);
            i += kTileRows;
            continue;
          }
        }
        multiply_tile<kTileRows, 1>(out, into, left, right, i, j, first, last, own);
      }
    }
  }
  if (upcoming) *upcoming = own;
}

// Fills in what `upper` left out.
template <class T>
INLINE void mirror(Matrix<T> matrix, int size) {
  for (int i = kPartSize<T>; i < size; ++i)
    for (int j = 0; j + kPartSize<T> <= i; j += kPartSize<T>)
      matrix[i].set(j, gather(matrix[j].entries + i, matrix.stride, kPartSize<T>));
}

// Narrow tiles keep several sums for each part, so that no addition waits for the one before.
template <int kSums, int kParts, class T>
INLINE void combine_tile(Row<T> out, Into into, const T* factors, Index step, Matrix<T> rows, int j,
                         int first, int last, Upcoming& upcoming) {
  Part<T> sums[kSums][kParts];
  clear(sums);
  const Index pace = upcoming.pace();
  Index ahead = upcoming.done;
  auto add = [&](int a, int k) {
    const Part<T> factor = factors[k * step];
    UNROLL
    for (int b = 0; b < kParts; ++b) {
      sums[a][b] = multiply_add(factor, rows[k](j + b * kPartSize<T>), sums[a][b]);
    }
  };
  int k = first;
  for (; k + kSums <= last; k += kSums) {
    prefetch(upcoming.start, ahead), ahead += pace;
    UNROLL
    for (int a = 0; a < kSums; ++a) add(a, k + a);
  }
  for (; kSums > 1 && k < last; ++k) add(0, k);
  upcoming.done = ahead;
  UNROLL
  for (int b = 0; b < kParts; ++b) {
    UNROLL
    for (int half = kSums / 2; half; half /= 2) {
      UNROLL
      for (int a = 0; a < half; ++a) sums[a][b] = sums[a][b] + sums[a + half][b];
    }
    const int at = j + b * kPartSize<T>;
    out.set(at, into == Into::kAdd ? out(at) + sums[0][b] : sums[0][b]);
  }
}

// out from Σ factors[k · step] rows[k], over `depth` rows of this width.
template <class T>
OUTLINE void combine(Row<T> out, Into into, const T* factors, Index step, Matrix<T> rows, int depth,
                     int width, Upcoming* upcoming = nullptr) {
  Upcoming own = upcoming ? *upcoming : Upcoming{reinterpret_cast<const char*>(out.entries)};
  constexpr int kSize = kPartSize<T>;
  for (int first = 0; first < depth; first += kBlock, into = Into::kAdd) {
    const int last = lesser(first + kBlock, depth);
    int j = 0;
    if constexpr (kWideTiles && !kIsTwofold<T>) {
      for (; j + 7 * kSize < width; j += 8 * kSize)
        combine_tile<1, 8>(out, into, factors, step, rows, j, first, last, own);
      for (; j + 3 * kSize < width; j += 4 * kSize)
        combine_tile<2, 4>(out, into, factors, step, rows, j, first, last, own);
      for (; j + kSize < width; j += 2 * kSize)
        combine_tile<4, 2>(out, into, factors, step, rows, j, first, last, own);
    }
    for (; j < width; j += kSize)
      combine_tile<kIsTwofold<T> ? 2 : 4, 1>(out, into, factors, step, rows, j, first, last, own);
  }
  if (upcoming) *upcoming = own;
}
template <class T>
INLINE void combine(Row<T> out, Into into, Row<T> factors, Matrix<T> rows, int depth, int width,
                    Upcoming* upcoming = nullptr) {
  combine<T>(out, into, factors.entries, 1, rows, depth, width, upcoming);
}

// out[i] = rows[i] · vector, for `height` rows.
template <class T>
OUTLINE void dot_rows(Row<T> out, Matrix<T> rows, Row<T> vector, int height, int width) {
  for (int i = height / kPartSize<T> * kPartSize<T>; i < height; i += kPartSize<T>)
    out.set(i, Part<T>(0));
  for (int i = 0; i < height; i += kTileRows) {
    Part<T> sums[kTileRows] = {0, 0, 0, 0};
    for (int j : parts<T>(width)) {
      UNROLL
      for (int a = 0; a < kTileRows; ++a) {
        sums[a] = multiply_add(rows[lesser(i + a, height - 1)](j), vector(j), sums[a]);
      }
    }
    UNROLL
    for (int a = 0; a < kTileRows; ++a)
      if (i + a < height) out.put(i + a, sum(sums[a]));
  }
}

// The 2-norm of the row whose parts `part(j)` gives.
template <class T, class Function>
INLINE double norm(int size, Function part) {
  RoughPart<T> squares = 0;
  for (int j : parts<T>(size)) {
    const RoughPart<T> value = rough(part(j));
    squares = multiply_add(value, value, squares);
  }
  return square_root(double(sum(squares)));
}

}  // namespace JAXMAP_BUILD
