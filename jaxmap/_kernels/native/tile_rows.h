// The first rung on a GPU gives each dataset a team, and each thread a few columns. The threads of
// a block copy its datasets' rows to shared memory, one slab ahead of the one that they work on.
//
// `../launches.py` gives all sizes but the number of rows as constants, and chooses the team.
#pragma once
#include "dataset.h"
#include "products.h"

namespace JAXMAP_BUILD {

constexpr int kColumns = Known::p, kSlab = Known::slab, kThreads = JAXMAP_THREADS;
constexpr int kOwned = (kColumns + kTeam - 1) / kTeam, kTeams = kThreads / kTeam;
constexpr int kAxes = JAXMAP_AXES;
constexpr bool kOneDesign = JAXMAP_ONE_DESIGN;  // all datasets have the same X
constexpr bool kRagged = JAXMAP_RAGGED;         // the last slab is short
constexpr bool kCentred = Known::fit_intercept, kWeighted = has(Known(), kWeights);
constexpr bool kHasY = has(Known(), kY);

// Calls `use(j)` with the first column of each part. A loop would be unrolled only after those
// inside it, which must know j to keep their arrays in registers.
template <int kPart = 0, class Use>
INLINE void each_part(Use use) {
  use(kPart * kTeam);
  if constexpr (kPart + 1 < kOwned) each_part<kPart + 1>(use);
}

// A row of a team, in registers. It is read and written as a `Row` is.
template <class T>
struct Held {
  Lanes<T> part[kOwned];

  Held() = default;
  // The part that starts at column j is `of(j)`.
  template <class Function>
  INLINE Held(Function of) {
    each_part([&](int j) { set(j, of(j)); });
  }
  INLINE Lanes<T> operator()(int j) const { return part[j / kTeam]; }
  INLINE void set(int j, Lanes<T> value) { part[j / kTeam] = value; }

  INLINE T operator[](int k) const {
    Lanes<T> chosen = 0;
    each_part([&](int j) { chosen = where(Mask<T>{k >= j}, (*this)(j), chosen); });
    return native::from_lane(chosen.value, k & (kTeam - 1));
  }
};

// Whether this thread's column in the part that starts at j exists.
INLINE bool is_column(int j) { return j + kTeam <= kColumns || j + lane() < kColumns; }
// That column, or else one that may be read in its place.
INLINE int column_of(int j) { return is_column(j) ? j + lane() : 0; }

// The sum over all columns.
template <class T, class Term>
INLINE T total_of(Term term) {
  Lanes<T> terms = 0;
  each_part([&](int j) { terms = terms + term(j); });
  return sum(terms);
}

// A dataset's place in the batch. Addresses are found as they are wanted, which saves registers.
template <class In>
struct Place {
  const Job& job;
  bool live;  // a spare team of the last block works on a copy, and writes nothing
  Index along[kAxes];

  INLINE Place(const Job& job, Index index) : job(job), live(index < job.batch.datasets) {
    index = live ? index : 0;
    UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const Index rest = axis + 1 < kAxes ? index / job.batch.sizes[axis] : 0;
      along[axis] = index - rest * job.batch.sizes[axis], index = rest;
    }
  }

  INLINE In* operator[](Operand operand) const {
    char* place = job.operands[operand];
    UNROLL
    for (int axis = 0; axis < kAxes; ++axis)
      place += along[axis] * job.batch.strides[axis][operand];
    return reinterpret_cast<In*>(place);
  }
  INLINE Held<In> parameter(Operand operand) const {
    const bool each = Known::per_feature >> operand & 1;
    return [&](int j) { return is_column(j) ? (*this)[operand][each ? j + lane() : 0] : 0; };
  }

  template <class T>
  INLINE void put(Operand operand, int at, T value) const {
    if (live && lane() == 0) reinterpret_cast<T*>((*this)[operand])[at] = value;
  }
  // Writes a row of an operand, whose part at column j is `of(j)`.
  template <class Function>
  INLINE void put_row(Operand operand, int row, Function of) const {
    each_part([&](int j) {
      const Lanes<In> part = of(j);
      if (live && is_column(j)) (*this)[operand][row * kColumns + j + lane()] = part.value;
    });
  }
};

// Rows that several threads read start on 16 bytes, so that one load brings several entries.
template <class T>
constexpr int kPerLoad = 16 / sizeof(T);
template <class T>
constexpr int kWidth = (kColumns + kPerLoad<T> - 1) / kPerLoad<T> * kPerLoad<T>;

// One team's shared memory.
template <class T>
struct alignas(16) Workspace {
  static constexpr int kPitch = kTeam == 1 ? kColumns : kWidth<T>;
  // Threads read neighbouring rows of the Gram matrix from different banks.
  static constexpr int kGramPitch =
      kTeam == 1 ? kWidth<T> : (kWidth<T> / kPerLoad<T> | 1) * kPerLoad<T>;
  using Slab = T[kSlab * kPitch];

  Slab X[kOneDesign ? 1 : 2];
  T y[2][kSlab], weights[kWeighted ? 2 : 1][kSlab];
  T gram[kColumns][kGramPitch];
  T line[kWidth<T>];
  const T* sources[kWeights + 2];
};

// Takes a team through its rows, and lets its threads pass rows to each other.
template <class T>
struct Rows {
  using Space = Workspace<T>;
  using Slab = typename Space::Slab;
  static constexpr int kPitch = Space::kPitch, kTeamBytes = JAXMAP_TEAM_BYTES;
  static_assert(sizeof(Space) <= kTeamBytes && kTeamBytes % 16 == 0);
  static_assert(kTeams * kTeamBytes + 2 * kOneDesign * sizeof(Slab) <= JAXMAP_BLOCK_BYTES);

  char* const block;
  Space& own;
  const int n;
  int buffer = 0, count = 0;  // which holds the current slab, and its rows

  INLINE Rows(const Place<T>& data, char* block)
      : block(block), own(space(threadIdx.x / kTeam)), n(data.job.shape.n) {
    if (lane() == 0)
      own.sources[kX] = data[kX], own.sources[kWeights] = data[kWeights],
      own.sources[kY] = data[kY];
  }

  // Each pass calls this, and then `advance` with the first row of each slab.
  INLINE void begin() { barrier(), fetch(0); }
  INLINE void advance(int first) {
    finish_copies(), barrier();
    buffer ^= 1, count = rows_from(first);
    if (first + kSlab < n) fetch(first + kSlab);
  }

  INLINE T* slab() const { return kOneDesign ? common(buffer) : own.X[buffer]; }
  // This thread's entry of row i, in the part that starts at column j.
  INLINE T x(int i, int j) const { return slab()[i * kPitch + column_of(j)]; }
  INLINE T& y(int i) const { return own.y[buffer][i]; }
  INLINE T weight(int i) const { return kWeighted ? own.weights[buffer][i] : 1; }

  // Fills a short slab with rows that add nothing to any sum about this point.
  INLINE void pad(const Held<T>& x, T y) {
    if (!kRagged || count == kSlab) return;
    // Teams that share a slab but not their weights have different points, and weights of 0.
    const bool writes = !kOneDesign || (!kWeighted && threadIdx.x < kTeam);
    NO_UNROLL
    for (int i = count; i < kSlab; ++i) {
      each_part([&](int j) {
        if (writes && is_column(j)) slab()[i * kPitch + j + lane()] = x(j).value;
      });
      if (lane() == 0) own.y[buffer][i] = y;
      if (lane() == 0 && kWeighted) own.weights[buffer][i] = 0;
    }
    barrier();
  }

  // Gives every thread of the team the whole of a row, in `own.line`.
  INLINE const T* spread(const Held<T>& row) const {
    barrier();
    each_part([&](int j) {
      if (is_column(j)) own.line[j + lane()] = row(j).value;
    });
    return barrier(), own.line;
  }

 private:
  INLINE Space& space(int team) const {
    return *reinterpret_cast<Space*>(block + team * kTeamBytes);
  }
  INLINE T* common(int which) const {
    return reinterpret_cast<Slab*>(block + kTeams * kTeamBytes)[which];
  }

  INLINE void fetch(int first) const {
    const int next = buffer ^ 1;
    const auto own_slab = [&](Space& to) { return kOneDesign ? common(next) : to.X[next]; };
    if constexpr (kPitch == kColumns)
      copy<kOneDesign ? 1 : kTeams, kColumns>(kX, first, own_slab);
    else
      copy_with_gaps(first, own_slab(own));
    if constexpr (kHasY) copy<kTeams, 1>(kY, first, [&](Space& to) { return to.y[next]; });
    if constexpr (kWeighted)
      copy<kTeams, 1>(kWeights, first, [&](Space& to) { return to.weights[next]; });
  }

  INLINE int rows_from(int first) const { return kRagged ? lesser(n - first, kSlab) : kSlab; }
  // How many entries one copy may take, where runs of this many start on a multiple of it.
  static constexpr int entries_for(int run) {
    return run % kPerLoad<T> == 0 ? kPerLoad<T> : run % 2 ? 1 : 2;
  }
  static constexpr int power_of_two_up_to(int limit) {
    return limit > 1 ? 2 * power_of_two_up_to(limit / 2) : 1;
  }

  // Starts to copy a slab for each of `kCount` teams, with rows of `kLength` entries.
  template <int kCount, int kLength, class Target>
  INLINE void copy(Operand operand, int first, Target target) const {
    constexpr int kEntries = entries_for(kRagged ? kLength : kSlab);
    constexpr int kCopies = kSlab * kLength / kEntries, kPerLine = 128 / sizeof(T) / kEntries;
    // Neighbouring threads copy neighbouring entries, of up to a cache line.
    constexpr int kLine = power_of_two_up_to(kCopies < kPerLine ? kCopies : kPerLine);
    constexpr int kCopiers = kLine > kThreads / kCount ? kLine : kThreads / kCount;
    const int start = threadIdx.x % kCopiers * kEntries, wanted = rows_from(first) * kLength;
    UNROLL
    for (int team = 0; team < kCount; team += kThreads / kCopiers) {
      Space& to = space(team + threadIdx.x % kThreads / kCopiers);
      const T* const from = to.sources[operand] + Index(first) * kLength + start;
      UNROLL
      for (int e = 0; e < kSlab * kLength; e += kCopiers * kEntries)
        if (start + e < wanted) start_copy<kEntries * sizeof(T)>(target(to) + start + e, from + e);
    }
  }

  // The same for rows of X that are further apart in the slab. Teams that share it take turns.
  INLINE void copy_with_gaps(int first, T* slab) const {
    constexpr int kEntries = entries_for(kColumns);
    const int row = kOneDesign ? threadIdx.x / kTeam : 0, column = lane() * kEntries;
    const T* const from = own.sources[kX] + Index(first + row) * kColumns + column;
    T* const to = slab + row * kPitch + column;
    UNROLL
    for (int i = 0; i < kSlab; i += kOneDesign ? kTeams : 1) {
      UNROLL
      for (int j = 0; j < kColumns; j += kTeam * kEntries)
        if (row + i < rows_from(first) && column + j < kColumns)
          start_copy<kEntries * sizeof(T)>(to + i * kPitch + j, from + i * kColumns + j);
    }
  }
};

}  // namespace JAXMAP_BUILD
