// The threads of a GPU that share a dataset: one thread, part of a warp, a warp or a whole block.
// This is the GPU's half of `lanes.h`, and the only file that holds barriers or assembly.
//
// A team runs in step. With `JAXMAP_IN_STEP` so do all the teams of a block, which must then reach
// every barrier, shuffle and vote together. A warp runs those far faster when it is whole.
#pragma once

namespace JAXMAP_BUILD {

constexpr int kWarp = 32, kTeam = JAXMAP_TEAM;
constexpr bool kInStep = JAXMAP_IN_STEP;

template <class T>
constexpr int kLanes = kTeam;
constexpr bool kOnGpu = true;
constexpr int kLargestPanel = 1;
// Products in tiles of several parts would repay their compile time only on a CPU.
constexpr bool kWideTiles = false;
template <class T>
using Native = T;

INLINE int lane() { return threadIdx.x % kTeam; }
// The team's threads in this warp, as bits; and those that meet at a barrier.
INLINE unsigned members() {
  if constexpr (kTeam >= kWarp) return ~0u;
  return ((1u << kTeam % kWarp) - 1) << (threadIdx.x % kWarp - lane());
}
INLINE unsigned callers() { return kInStep ? ~0u : members(); }

// What any of the threads read or wrote before this comes before what any does after.
INLINE void barrier() {
  if constexpr (kTeam > kWarp)
    __syncthreads();
  else if constexpr (kInStep || kTeam > 1)
    __syncwarp(callers());
}

// Of the teams that must take the same branch as this one.
INLINE bool some_team(bool flag) {
  return kInStep && kTeam < kWarp ? __ballot_sync(~0u, flag) : flag;
}

INLINE float square_root(float x) { return sqrtf(x); }
INLINE double square_root(double x) { return sqrt(x); }
INLINE float magnitude(float x) { return fabsf(x); }
INLINE float logarithm(float x) { return logf(x); }
INLINE double logarithm(double x) { return log(x); }
INLINE double fused(double a, double b, double c) { return fma(a, b, c); }
template <class T>
INLINE void prefetch(const T*, Index) {}
INLINE int lowest_bit(unsigned bits) { return __ffs(bits) - 1; }

template <class T>
INLINE void write_if(bool wanted, T* place, T value) {
  barrier();  // for earlier reads to finish
  if (wanted) *place = value;
  barrier();  // for later reads to see it
}
template <class T>
INLINE void write(T* place, T value) {
  write_if(lane() == 0, place, value);
}

// A copy from global to shared memory, which is whole once its thread has called `finish_copies`.
#ifdef __CUDA_ARCH__
template <int kBytes>
INLINE void start_copy(void* to, const void* from) {
  const unsigned place = __cvta_generic_to_shared(to);
  if constexpr (kBytes == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(place), "l"(from));
  else
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(place), "l"(from),
                 "n"(kBytes));
}
INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif

namespace native {

INLINE float root(float x) { return sqrtf(x); }
INLINE double root(double x) { return sqrt(x); }
INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double multiply_add(double a, double b, double c) { return fma(a, b, c); }
INLINE double fused(double a, double b, double c) { return fma(a, b, c); }
template <class T, class Entry>
INLINE T make(Entry entry) {
  return entry(lane());
}
template <class T>
INLINE T load(const T* place) {
  return place[lane()];
}
template <class T, class In>
INLINE T load(const In* place, int count) {
  return lane() < count ? place[lane()] : 0;
}
template <class T>
INLINE void store(T* place, T value) {
  write_if(true, place + lane(), value);
}
template <class Out, class T>
INLINE void store(Out* place, T value, int count, int stride) {
  write_if(lane() < count, place + lane() * stride, Out(value));
}
template <class Out, class T>
INLINE T rounded(T value) {
  return Out(value);
}
INLINE double lowest_bits_as_exponent(double x) {
  return __longlong_as_double((unsigned long long)__double_as_longlong(x) << 52);
}

// The value of lane `source`.
template <class T>
INLINE T from_lane(T value, int source) {
  if constexpr (kTeam > kWarp) {
    __shared__ T posted[kTeam];
    store(posted, value);
    return posted[source];
  } else {
    return kTeam == 1 ? value : __shfl_sync(callers(), value, source, kTeam);
  }
}
template <int kFlip, class T>
INLINE T exchange(T value) {
  if constexpr (kFlip >= kWarp)
    return from_lane(value, lane() ^ kFlip);
  else
    return __shfl_xor_sync(callers(), value, kFlip, kTeam < kWarp ? kTeam : kWarp);
}
template <class T>
INLINE T first(T value) {
  return from_lane(value, 0);
}
template <class T>
INLINE T own(T value, int) {
  return value;
}

// A team of more than a warp has no room for its bits, and gets only whether there are any.
template <class T>
INLINE unsigned bits(bool flag) {
  if constexpr (kTeam > kWarp) return __syncthreads_or(flag);
  if constexpr (kTeam == 1) return flag;
  return (__ballot_sync(callers(), flag) & members()) >> (threadIdx.x % kWarp - lane());
}

}  // namespace native
}  // namespace JAXMAP_BUILD
