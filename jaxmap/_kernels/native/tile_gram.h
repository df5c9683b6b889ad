// One pass over a dataset's rows, for its Gram matrix and its correlations with y. Each thread sums
// the rows of the matrix that belong to its columns, in registers.
//
// With an intercept, the sums are about the mean of the first slab that has any weight. What that
// leaves of the mean is taken out afterwards, and the bounds count the cancellation.
#pragma once
#include "design.h"
#include "tile_rows.h"

namespace JAXMAP_BUILD {

template <class T>
struct Moments {
  using Each = Lanes<T>;
  static constexpr int kPitch = Rows<T>::kPitch;

  Rows<T>& rows;
  Held<T> shift, mean, squares, correlations;  // the columns' means are shift + mean
  T y_shift = 0, y_mean = 0, y_squares = 0;
  T y_sizes = 0;  // 0 only if y is constant, and NaN only if it has a NaN
  T weight = 0, present = 0, log_weights = 0;
  T growth = 1;  // how many times the usual rounding the sums have
  bool ordinary = true;

  INLINE Moments(Rows<T>& rows) : rows(rows) {}

  // Leaves the Gram matrix about `shift` in the workspace, if it is `wanted`.
  template <bool kCounts>
  INLINE void measure(bool wanted) {
    shift = mean = correlations = zeros();
    Tally whole;
    bool centred = !kCentred;
    rows.begin();
    NO_UNROLL
    for (int start = 0; start < rows.n; start += kBlock) {
      Tally tally;
      Held<T> sums = zeros(), products = zeros();
      T tile[kOwned][kColumns];
      clear(tile);
      NO_UNROLL
      for (int first = start; first < lesser(start + kBlock, rows.n); first += kSlab) {
        rows.advance(first);
        if (kCentred && some_team(!centred)) centred = find_shift(centred);
        rows.pad(shift, y_shift);
        prepare_y<kCounts>(tally);
        if (!kSharesGram || wanted)
          accumulate<true>(tile, sums, products);
        else
          accumulate<false>(tile, sums, products);
      }
      whole.add(tally);
      each_part([&](int j) {
        if (!is_column(j)) return;
        mean.set(j, mean(j) + sums(j)), correlations.set(j, correlations(j) + products(j));
        if (!wanted) return;
        T* const row = rows.own.gram[j + lane()];
        UNROLL
        for (int c = j; c < kColumns; ++c) row[c] = tile[j / kTeam][c] + (start ? row[c] : 0);
      });
    }
    y_mean = kCentred ? sum(whole.y) : 0, y_squares = sum(whole.squares);
    y_sizes = sum(whole.sizes), weight = kWeighted ? sum(whole.weight) : rows.n;
    present = kWeighted && kCounts ? sum(whole.present) : rows.n;
    log_weights = kWeighted && kCounts ? sum(whole.logs) : 0;
    ordinary = !kWeighted || !any(whole.negative < 0);
    barrier();
  }

  // Takes out the mean, and fills in the lower part of the Gram matrix.
  INLINE void finish() {
    const T share = 1 / weight, y_sum = y_mean, y_before = y_squares;
    const Held<T> sums = mean;
    const T* const all_sums = kCentred ? rows.spread(sums) : nullptr;
    const Held<T> before = diagonal();
    each_part([&](int j) {
      mean.set(j, kCentred ? sums(j) * share : 0);
      if (!kCentred || !is_column(j)) return;
      T* const row = rows.own.gram[j + lane()];
      UNROLL
      for (int c = j; c < kColumns; ++c)
        row[c] = native::multiply_add(-mean(j).value, all_sums[c], row[c]);
    });
    barrier();
    each_part([&](int j) {
      UNROLL
      for (int c = 0; c < j; ++c)
        if (is_column(j)) rows.own.gram[j + lane()][c] = rows.own.gram[c][j + lane()];
    });
    barrier();
    squares = diagonal();
    if constexpr (kCentred) {
      y_mean = y_sum * share, y_squares -= y_mean * y_sum;
      Each worst = grown(y_before, y_squares);
      each_part([&](int j) {
        correlations.set(j, correlations(j) - sums(j) * y_mean);
        worst = maximum(worst, grown(before(j), squares(j)));
      });
      growth = largest(worst), ordinary &= in_range(Each(weight)).flags;
    }
    ordinary &= in_range(Each(y_squares)).flags || y_sizes == 0;
  }

  // The Gram matrix times a vector.
  INLINE Held<T> times(const Held<T>& vector) const {
    const T* const entries = rows.spread(vector);
    return [&](int j) {
      const T* const row = rows.own.gram[column_of(j)];
      T total = 0;
      UNROLL
      for (int c = 0; c < kColumns; ++c) total = native::multiply_add(row[c], entries[c], total);
      return is_column(j) ? total : 0;
    };
  }

  // This thread's entry of row i about `shift`, or 0 if the row is absent.
  INLINE T shifted(int i, int j) const {
    const T z = kCentred ? rows.x(i, j) - shift(j).value : rows.x(i, j);
    return kWeighted && rows.weight(i) == 0 ? 0 : z;
  }

 private:
  static constexpr bool kSharesGram = Known::whole_gram;

  // Sums over the rows that this thread has prepared.
  struct Tally {
    Each y = 0, squares = 0, sizes = 0, weight = 0, negative = 0, present = 0, logs = 0;

    INLINE void add(const Tally& more) {
      y = y + more.y, squares = squares + more.squares, sizes = sizes + more.sizes;
      weight = weight + more.weight, negative = where(more.negative < 0, -1, negative);
      present = present + more.present, logs = logs + more.logs;
    }
  };

  static INLINE Held<T> zeros() {
    return [](int) { return 0; };
  }
  static INLINE Each grown(Each before, Each after) {
    return where(before == 0, 1, where(after > 0, before / after, Digits<T>::kHuge));
  }
  INLINE Held<T> diagonal() const {
    return [&](int j) { return is_column(j) ? rows.own.gram[j + lane()][j + lane()] : 0; };
  }

  // The mean is taken about a row, so that a constant column becomes exactly zero. Returns whether
  // there is a shift now.
  INLINE bool find_shift(bool known) {
    int anchor = 0;
    while (kWeighted && anchor + 1 < rows.count && rows.weight(anchor) == 0) ++anchor;
    const Held<T> origin = [&](int j) { return rows.x(anchor, j); };
    const T y_origin = kHasY ? rows.y(anchor) : 0;
    Held<T> moments = zeros();
    T mass = 0, y_moment = 0;
    NO_UNROLL
    for (int i = anchor; i < rows.count; ++i) {
      const T w = rows.weight(i);
      if (w == 0) continue;
      each_part([&](int j) { moments.set(j, moments(j) + (rows.x(i, j) - origin(j)) * w); });
      mass += w, y_moment += kHasY ? (rows.y(i) - y_origin) * w : 0;
    }
    barrier();
    if (known || mass == 0) return known;
    const T share = 1 / mass;
    shift = [&](int j) { return is_column(j) ? origin(j) + moments(j) * share : 0; };
    y_shift = y_origin + y_moment * share;
    y_shift = is_finite(Each(y_shift)).flags ? y_shift : 0;
    return true;
  }

  // Replaces y by W (y − shift). The threads take its rows in turn.
  template <bool kCounts>
  INLINE void prepare_y(Tally& tally) const {
    UNROLL
    for (int first = 0; first < kSlab; first += kTeam) {
      const int i = first + lane();
      if (kTeam > kSlab && i >= kSlab) break;
      const T w = rows.weight(i);
      if constexpr (kWeighted) {
        tally.weight = tally.weight + w, tally.negative = where(Each(w) < 0, -1, tally.negative);
        if (kCounts) tally.present = tally.present + T(w != 0);
        if (kCounts && w != 0 && w != 1) tally.logs = tally.logs + logarithm(w);
      }
      if constexpr (kHasY) {
        const T y = kWeighted && w == 0 ? 0 : kCentred ? rows.y(i) - y_shift : rows.y(i);
        const T weighed = kWeighted ? w * y : y;
        tally.y = tally.y + weighed, tally.sizes = tally.sizes + magnitude(y);
        tally.squares = multiply_add(Each(weighed), y, tally.squares);
        if (kCentred || kWeighted) rows.y(i) = weighed;
      }
    }
  }

  // Only the blocks on and above the diagonal are summed.
  template <bool kGram>
  INLINE void accumulate(T (&tile)[kOwned][kColumns], Held<T>& sums, Held<T>& products) const {
    constexpr bool kChanged = kCentred || kWeighted, kRewritten = kGram && kChanged && kTeam > 1;
    T* const slab = kRewritten && kOneDesign ? rows.own.X[0] : rows.slab();
    if constexpr (kRewritten) {
      each_part([&](int j) {
        if (!is_column(j)) return;
        UNROLL
        for (int i = 0; i < kSlab; ++i) slab[i * kPitch + j + lane()] = shifted(i, j);
      });
    }
    if (kChanged && kTeam > 1) barrier();
    UNROLL
    for (int i = 0; i < kSlab; ++i) {
      const Held<T> z = [&](int j) {
        return kRewritten ? slab[i * kPitch + column_of(j)] : shifted(i, j);
      };
      each_part([&](int j) {
        const T weighed = kWeighted ? z(j).value * rows.weight(i) : z(j).value;
        if (kCentred) sums.set(j, sums(j) + weighed);
        if (kHasY) products.set(j, multiply_add(z(j), rows.y(i), products(j)));
        UNROLL
        for (int c = j; c < (kGram ? kColumns : 0); ++c) {
          const T other = kTeam == 1 ? z(c).value : slab[i * kPitch + c];
          tile[j / kTeam][c] = native::multiply_add(weighed, other, tile[j / kTeam][c]);
        }
      });
    }
  }
};

// Solves dataset `own`. Where many share a design, an earlier launch has one team for each design,
// and leaves their Gram matrices in `scratch`.
template <class Rung>
INLINE void run_in_step(const Job& job, const Launch& launch, Index own, char* block,
                        char* scratch) {
  using T = typename Rung::Number;
  const bool shares = Known::whole_gram, prepares = shares && !launch.fresh;
  const Place<T> data(job, prepares ? own * launch.uses : own);
  Rows<T> rows(data, block);
  Moments<T> moments(rows);
  moments.template measure<Rung::kCounts>(!shares || prepares);
  if (shares) {
    const Index design = !data.live ? 0 : prepares ? own : own / launch.uses;
    T* const kept = reinterpret_cast<T*>(scratch) + design * kColumns * kColumns + lane();
    each_part([&](int j) {
      if (!is_column(j)) return;
      T* const row = rows.own.gram[j + lane()];
      UNROLL
      for (int c = j; c < kColumns; ++c)
        if (!prepares)
          row[c] = kept[c * kColumns + j];
        else if (data.live)
          kept[c * kColumns + j] = row[c];
    });
    if (prepares) return;
    barrier();
  }
  moments.finish();
  Rung(data, moments).solve();
}

}  // namespace JAXMAP_BUILD
