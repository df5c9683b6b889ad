// Small ridge fits on a CPU, with a dataset in each lane, since one alone would leave the vector
// units waiting on its own results. The method and the error bound are those of `primal.h`.
// Nothing here branches on a value: whatever is out of the ordinary is left to the next rung.
#pragma once
#include "gaussian.h"

namespace JAXMAP_BUILD {

template <class In, class Real>
struct InterleavedRung : Shaped {
  using Each = Lanes<Real>;  // a value for each dataset
  static constexpr int kCount = kLanes<Real>;
  static constexpr int kTile = 3;

  const int width;  // y is column p, and zeros fill the last tile
  const int slab;
  Each *rows, *roots, *gram, *inverse, *shift, *sums, *loc, *unit, *ridge, *side, *offset;
  Each *couplings, *directions;  // as in `penalty.h` and `inverse.h`, if they are wanted
  Dataset<In> base;
  const Index* strides = nullptr;
  Index members[kCount];  // each lane's distance from `base` along the fastest axis
  Each total, y_peak, y_flaw;
  Index fetched = 0, pace = 0;  // the products fetch the next datasets' X, in bytes

  static bool suits(Known shape) { return shape.interleaved; }

  InterleavedRung(Known shape, Arena& arena)
      : Shaped(shape), width(rounded_up(p + 1, kTile)), slab(shape.interleaved) {
    auto zeros = [&](int count) {
      Each* const entries = arena.take<Each>(count);
      for (int e = 0; entries && e < count; ++e) entries[e] = 0;
      return entries;
    };
    rows = zeros(slab * width), roots = zeros(slab);
    gram = zeros(width * width), inverse = zeros(width * width);
    couplings = zeros(has(shape, kPrecision) ? width * width : 0);
    directions = zeros(has(shape, kGain) ? rounded_up(p * p, kCount) : 0);
    Each** const vectors[] = {&shift, &sums, &loc, &unit, &ridge, &side, &offset};
    for (Each** vector : vectors) *vector = zeros(width);
  }

  bool run(const Job& job, Index first, Index last, bool fresh) {
    bool unfinished = false;
    strides = job.batch.strides[0];
    while (first < last) {
      const Cursor<In> cursor(job, first);
      const Index length = lesser(last, cursor.run_end) - first;
      base = cursor.data, first += length;
      for (Index next = 0; next < length;) {
        int size = 0;
        for (; next < length && size < kCount; ++next)
          if (fresh || *at<int>(kStatus, next) == kUnfinished) members[size++] = next;
        if (size == 0) break;
        for (int k = size; k < kCount; ++k) members[k] = members[0];
        measure();
        unfinished |= solve(size);
      }
    }
    return unfinished;
  }

 private:
  template <class T = In>
  INLINE T* at(Operand operand, Index member) const {
    return reinterpret_cast<T*>(base.operands[operand] + member * strides[operand]);
  }

  INLINE Each entry(Operand operand, Index j) const {
    if (strides[operand] == 0) return base[operand][j];
    return Each::make([&](int k) { return at(operand, members[k])[j]; });
  }
  INLINE Each parameter(Operand operand, int j) const {
    return entry(operand, shape.per_feature >> operand & 1 ? j : 0);
  }

  // Copies `height` rows of `length` entries of an operand to rows of `out` that are `stride`
  // apart.
  OUTLINE void fetch(Operand operand, Index first, int height, int length, Each* out,
                     int stride) const {
    if (strides[operand] == 0) {
      const In* shared = base[operand] + first * length;
      for (int j = 0; j < length; ++j)
        for (Index i = 0; i < height; ++i) out[i * stride + j] = shared[i * length + j];
      return;
    }
    const In* sources[kCount];
    UNROLL
    for (int k = 0; k < kCount; ++k) sources[k] = at(operand, members[k]) + first * length;
    const Index ahead = kCount * strides[operand] / Index(sizeof(In));
    int column = 0, e = 0;
    auto put = [&](Each value) {
      out[column] = value;
      if (++column == length) column = 0, out += stride;
    };
    for (; e + kCount <= height * length; e += kCount) {
      Each block[kCount];
      UNROLL
      for (int k = 0; k < kCount; ++k) block[k] = load<Real>(sources[k] + e, kCount);
      if (operand != kX) {
        UNROLL
        for (int k = 0; k < kCount; ++k) prefetch(sources[k] + e, ahead);
      }
      transpose(block);
      UNROLL
      for (int k = 0; k < kCount; ++k) put(block[k]);
    }
    for (; e < height * length; ++e) put(Each::make([&](int k) { return sources[k][e]; }));
  }

  // The Gram matrix of [X y], about `shift` if there is an intercept.
  INLINE void measure() {
    const bool weighted = has(shape, kWeights);
    const Index tiles = width / kTile * (width / kTile + 1) / 2;
    fetched = kCount * strides[kX], pace = (fetched + tiles * shape.n - 1) / (tiles * shape.n);
    total = y_peak = y_flaw = 0;
    for (int j = 0; j <= p; ++j) shift[j] = sums[j] = 0;
    for (Index first = 0; first < shape.n; first += slab) {
      const int count = lesser<Index>(slab, shape.n - first);
      fetch(kX, first, count, p, rows, width);
      fetch(kY, first, count, 1, rows + p, width);
      if (weighted) {
        fetch(kWeights, first, count, 1, roots, 1);
        for (Each *root = roots, *end = roots + count; root < end; ++root)
          *root = square_root(*root);
      }
      if (weighted)
        shape.fit_intercept ? prepare<true, true>(first, count)
                            : prepare<true, false>(first, count);
      else
        shape.fit_intercept ? prepare<false, true>(first, count)
                            : prepare<false, false>(first, count);
      for (int i = 0; i < width; i += kTile) {
        accumulate<true>(i, i, count, first == 0);
        for (int j = i + kTile; j < width; j += kTile) accumulate<false>(i, j, count, first == 0);
      }
    }
  }

  // Centres and weighs the slab, a tile of columns at a time.
  template <bool kWeighted, bool kCentred>
  OUTLINE void prepare(Index first, int count) {
    Each* const rows = this->rows;
    const Each* const roots = this->roots;
    const int width = this->width;
    auto present = [&](int i, Each value) {
      return kWeighted ? where(roots[i] == 0, 0, value) : value;
    };
    auto weighed = [&](int i, Each value) {
      return kWeighted ? present(i, value * roots[i]) : value;
    };
    Each mass = kWeighted ? 0 : count, flaw = y_flaw, peak = y_peak;
    for (int i = 0; i < count; ++i) {
      const Each y = present(i, rows[i * width + p]);
      flaw = where(is_finite(y), flaw, 1), peak = maximum(peak, magnitude(y));
      if constexpr (kWeighted && kCentred) mass = multiply_add(roots[i], roots[i], mass);
    }
    total = total + mass, y_flaw = flaw, y_peak = peak;
    if constexpr (kWeighted || kCentred)
      for (int j = 0; j < width; j += kTile) {
        Each centre[kTile] = {0, 0, 0}, moments[kTile] = {0, 0, 0};
        if (kCentred && first == 0) {
          // The first slab's mean, taken about a row so that a constant column becomes zero.
          for (int i = kWeighted ? 0 : count - 1; i < count; ++i) {
            UNROLL
            for (int a = 0; a < kTile; ++a) {
              const Each x = rows[i * width + j + a];
              centre[a] = kWeighted ? where(roots[i] == 0, centre[a], x) : x;
            }
          }
          for (int i = 0; i < count; ++i) {
            UNROLL
            for (int a = 0; a < kTile; ++a) {
              const Each z = present(i, rows[i * width + j + a] - centre[a]);
              moments[a] =
                  kWeighted ? multiply_add(z, roots[i] * roots[i], moments[a]) : moments[a] + z;
            }
          }
          const Each share = where(mass == 0, 0, 1 / mass);
          UNROLL
          for (int a = 0; a < kTile; ++a) {
            shift[j + a] = multiply_add(moments[a], share, centre[a]), moments[a] = 0;
          }
        }
        UNROLL
        for (int a = 0; a < kTile; ++a) centre[a] = shift[j + a];
        for (int i = 0; i < count; ++i) {
          UNROLL
          for (int a = 0; a < kTile; ++a) {
            Each& z = rows[i * width + j + a];
            z = weighed(i, kCentred ? z - centre[a] : z);
            if constexpr (kCentred)
              moments[a] = kWeighted ? multiply_add(z, roots[i], moments[a]) : moments[a] + z;
          }
        }
        UNROLL
        for (int a = 0; a < kTile; ++a)
          if (kCentred && j + a <= p) sums[j + a] = sums[j + a] + moments[a];
      }
  }

  template <bool kDiagonal>
  INLINE void accumulate(int i, int j, int count, bool fresh) {
    Each tile[kTile][kTile];
    clear(tile);
    const char* start = at<char>(kX, members[0]);
    Index ahead = fetched;
    for (const Each *row = rows, *end = rows + count * width; row < end; row += width) {
      prefetch(start, ahead), ahead += pace;
      UNROLL
      for (int a = 0; a < kTile; ++a) {
        UNROLL
        for (int b = kDiagonal ? a : 0; b < kTile; ++b) {
          tile[a][b] = multiply_add(row[i + a], row[(kDiagonal ? i : j) + b], tile[a][b]);
        }
      }
    }
    fetched = ahead;
    UNROLL
    for (int a = 0; a < kTile; ++a) {
      UNROLL
      for (int b = kDiagonal ? a : 0; b < kTile; ++b) {
        Each& sum = gram[(i + a) * width + j + b];
        sum = fresh ? tile[a][b] : sum + tile[a][b];
      }
    }
  }

  // Takes out what the shift left of the mean, mirrors the matrix, and returns by how much the
  // cancellation has grown its rounding.
  INLINE Each finish_gram() {
    Each growth = 1;
    const Each share = where(total == 0, 0, 1 / total);
    for (int i = 0; i <= p; ++i) {
      const Each before = gram[i * width + i], mean = sums[i] * share;
      for (int j = i; j <= p; ++j)
        gram[i * width + j] = gram[j * width + i] = gram[i * width + j] - mean * sums[j];
      if (shape.fit_intercept) {
        const Each after = gram[i * width + i];
        growth = maximum(
            growth, where(before == 0, 1, where(after > 0, before / after, Digits<Real>::kHuge)));
      }
      sums[i] = mean;
    }
    return growth;
  }

  // out = matrix · vector, for a matrix of `width` rows and columns.
  INLINE void multiply(Each* out, const Each* matrix, const Each* vector) const {
    for (int i = 0; i < p; i += kTile) {
      Each sums[kTile] = {0, 0, 0};
      for (int j = 0; j < p; ++j) {
        UNROLL
        for (int a = 0; a < kTile; ++a)
          sums[a] = multiply_add(matrix[(i + a) * width + j], vector[j], sums[a]);
      }
      UNROLL
      for (int a = 0; a < kTile; ++a) out[i + a] = sums[a];
    }
  }

  // Sweeps the upper triangle of `inverse`. Returns the inverse's Frobenius norm, or NaN.
  INLINE Each invert(Each smallest) const {
    Each* const matrix = inverse;
    Each* const change = offset;
    Each squares = 0;
    for (int k = 0; k < p; ++k) {
      for (int j = 0; j < p; ++j) change[j] = matrix[j < k ? j * width + k : k * width + j];
      const Each weight = -1 / change[k];
      squares = where(change[k] > smallest, squares, Digits<Real>::kHuge);
      if (has(shape, kGain)) {
        const Each gain = 1 / square_root(change[k]);
        for (int j = 0; j < k; ++j) directions[k * p + j] = -change[j] * unit[j] * gain;
        directions[k * p + k] = unit[k] * gain;
      }
      change[k] = change[k] - 1;
      for (int i = 0; i < p; i += kTile) {
        Each shares[kTile];
        UNROLL
        for (int a = 0; a < kTile; ++a) shares[a] = change[i + a] * weight;
        for (int j = i; j < p; ++j) {
          const Each own = change[j];
          UNROLL
          for (int a = 0; a < kTile; ++a) {
            Each& entry = matrix[(i + a) * width + j];
            entry = multiply_add(shares[a], own, entry);
          }
        }
      }
    }
    for (int i = 0; i < p; ++i) {
      Each others = 0;
      for (int j = i + 1; j < p; ++j) {
        const Each value = matrix[i * width + j] = matrix[j * width + i] = -matrix[i * width + j];
        others = multiply_add(value, value, others);
      }
      const Each own = matrix[i * width + i] = 2 - matrix[i * width + i];
      squares = squares + multiply_add(own, own, others + others);
    }
    return square_root(squares);
  }

  INLINE bool solve(int size) {
    const Each rounding =
        finish_gram() * Real(product_error<Real>(shape.n, slab) + sweep_error<Real>(p));
    const Each noise = entry(kNoise, 0), energy = gram[p * width + p];
    auto ordinary = (noise > 0) & is_finite(noise) & (in_range(energy) | (y_peak == 0));
    if (shape.fit_intercept) ordinary = ordinary & (in_range(total) | (total == 0));
    Each loc_squares = 0, loc_sizes = 0;
    const bool coupled = has(shape, kPrecision);
    if (coupled) fetch(kPrecision, 0, p, p, couplings, width);
    for (int j = 0; j < p; ++j) {
      const Each scale = parameter(kGaussianScale, j), root = noise / scale,
                 squares = gram[j * width + j];
      ridge[j] = where(scale == 0, 0, root * root);
      if (coupled)
        ridge[j] = couplings[j * width + j] * noise * noise, couplings[j * width + j] = 0;
      const Each diagonal = squares + ridge[j];
      ordinary = ordinary & (scale >= 0) & is_finite(squares) & ((scale == 0) | in_range(diagonal));
      unit[j] = where(scale == 0, 0, 1 / square_root(diagonal));
      loc[j] = parameter(kLoc, j);
      loc_squares = multiply_add(loc[j] * squares, loc[j], loc_squares);
      loc_sizes = loc_sizes + magnitude(loc[j]);
    }
    for (int i = 0; i < p; ++i) {
      inverse[i * width + i] = 1;
      for (int j = i + 1; j < p; ++j)
        inverse[i * width + j] = gram[i * width + j] * unit[i] * unit[j];
      for (int j = i + 1; coupled && j < p; ++j) {
        const Each more = couplings[i * width + j] * (noise * unit[i]) * (noise * unit[j]);
        inverse[i * width + j] = inverse[i * width + j] + more;
      }
    }
    const Each norm = invert(rounding * Real(kSmallestPivot));
    const Real unread = has(shape, kPrecisionLow) ? Digits<In>::kRoundoff : 0;
    const Each drift = (coupled ? rounding + unread + entry(kPrecisionError, 0) : rounding) * norm;

    if (any(loc_sizes != 0))
      multiply(side, gram, loc);
    else
      for (int j = 0; j < p; ++j) side[j] = 0;
    for (int j = 0; j < p; ++j) side[j] = (gram[p * width + j] - side[j]) * unit[j];
    multiply(offset, inverse, side);
    Each offset_squares = 0, coef_squares = 0, intercept = shift[p];
    Each* const coef = shift;
    for (int j = 0; j < p; ++j) {
      const Each value =
          where(offset[j] == 0, loc[j], rounded_to<In>(multiply_add(offset[j], unit[j], loc[j])));
      offset_squares = multiply_add(offset[j], offset[j], offset_squares);
      coef_squares = multiply_add(value * gram[j * width + j], value, coef_squares);
      intercept = intercept - (shift[j] + sums[j]) * value;
      coef[j] = value;
    }
    intercept = shape.fit_intercept ? rounded_to<In>(intercept + sums[p]) : 0;
    multiply(side, gram, coef);
    if (coupled) {
      for (int j = 0; j < p; ++j) sums[j] = (coef[j] - loc[j]) * noise;
      multiply(offset, couplings, sums);
      for (int j = 0; j < p; ++j) side[j] = multiply_add(offset[j], noise, side[j]);
    }
    Each worst = 0;
    for (int j = 0; j < p; ++j)
      worst =
          maximum(worst, magnitude(gram[p * width + j] - side[j] - ridge[j] * (coef[j] - loc[j])) *
                             unit[j]);

    const Each y_length = square_root(energy), loc_length = square_root(loc_squares);
    const Each whole = y_length + loc_length, floor = y_length * Real(kNearZero);
    const Each optimality = rounded_to<In>(worst / where(whole > 0, whole, 1));
    const Each loss = maximum(square_root(norm) * Real(1 / kCoveredLoss), 1);
    const Each error = drift * (loss * square_root(offset_squares) + loc_length + floor);
    const Each allowed = maximum(square_root(coef_squares), floor) * Real(kPromisedError<In>);
    ordinary = ordinary & (in_range(whole * whole) | ((y_peak == 0) & (loc_sizes == 0)));
    ordinary =
        ordinary & is_finite(coef_squares) & is_finite(intercept) & (drift < Real(kLargestDrift));
    if (has(shape, kTol)) ordinary = ordinary & (entry(kTol, 0) >= optimality);
    if (sizeof(In) == 8)
      ordinary = ordinary & (norm < Real(kUnrefinedDouble * square_root(double(p))));
    const unsigned trusted = bits(ordinary & (allowed >= error)), invalid = bits(y_flaw != 0);

    if (has(shape, kGain)) write_root(size, norm);
    for (int k = 0; k < size; ++k) {
      In* out = at(kCoef, members[k]);
      for (int j = 0; j < p; ++j) out[j] = coef[j].value[k];
      *at(kIntercept, members[k]) = intercept.value[k];
      *at(kOptimality, members[k]) = optimality.value[k];
      *at<int>(kStatus, members[k]) = trusted >> k & 1 ? kConverged : kUnfinished;
      *at<int>(kSteps, members[k]) = trusted >> k & 1;
      if (invalid >> k & 1) refuse(members[k]);
    }
    return ~(trusted | invalid) & ((1u << size) - 1);
  }

  OUTLINE void write_root(int size, Each norm) const {
    for (int e = 0; e < p * p; e += kCount) {
      Each block[kCount];
      UNROLL
      for (int k = 0; k < kCount; ++k) block[k] = directions[e + k];
      transpose(block);
      for (int k = 0; k < size; ++k) store(at(kDirections, members[k]) + e, block[k], p * p - e);
    }
    for (int k = 0; k < size; ++k) *at(kGain, members[k]) = norm.value[k];
  }

  OUTLINE void refuse(Index member) const {
    Dataset<In> data;
    for (int k = 0; k < kOperands; ++k) data.operands[k] = at<char>(Operand(k), member);
    data.refuse(shape);
  }
};

}  // namespace JAXMAP_BUILD
