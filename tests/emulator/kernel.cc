// Runs `gpu.cu` itself on a CPU, a team at a time. Each thread is a coroutine that gives way at
// every shuffle, vote and barrier. They take turns in alternating order, so that a thread which
// reads what another writes in between sees both orders.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <vector>

#define __CUDACC__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#undef __noinline__
#define __noinline__
#define __align__(bytes)
#define __launch_bounds__(threads)
#define __ffs __builtin_ffs

// What NVRTC takes as constants is read at run time here, so that one build serves many shapes.
#define JAXMAP_THREADS blockDim.x
#define JAXMAP_SHARED (shared_bytes > 0)

enum Failure { kNone, kPartedWays = 1001, kWrongMask, kSharedOverrun };
constexpr unsigned kSharedLimit = 48 << 10, kGuard = 4096;

static struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;
static unsigned shared_bytes;
extern "C" {
alignas(64) char shared_scratch[kSharedLimit + kGuard];
}
static ucontext_t scheduler, contexts[JAXMAP_TEAM];
static int waits[JAXMAP_TEAM];  // what each thread last gave way at; 0 once it has finished
static Failure failure;

static unsigned own_lane() { return threadIdx.x % JAXMAP_TEAM; }

static void give_way(unsigned mask, int kind) {
  if (__builtin_popcount(mask) != JAXMAP_TEAM || !(mask >> threadIdx.x % 32 & 1))
    failure = kWrongMask;
  waits[own_lane()] = kind;
  swapcontext(&contexts[own_lane()], &scheduler);
}
static void __syncwarp(unsigned mask) { give_way(mask, 1); }

template <class T>
static const T* post(unsigned mask, T value) {
  // A thread may post again before another has read, so two sets of places take turns.
  static T posted[2][JAXMAP_TEAM];
  static unsigned turns[JAXMAP_TEAM];
  T* places = posted[turns[own_lane()]++ % 2];
  places[own_lane()] = value;
  give_way(mask, 1 + sizeof(T));
  return places;
}
template <class T>
static T __shfl_sync(unsigned mask, T value, int from, int) {
  return post(mask, value)[from];
}
template <class T>
static T __shfl_xor_sync(unsigned mask, T value, int flip, int) {
  return post(mask, value)[own_lane() ^ flip];
}
static unsigned __ballot_sync(unsigned mask, bool flag) {
  const bool* flags = post(mask, flag);
  unsigned votes = 0;
  for (int k = 0; k < JAXMAP_TEAM; ++k) votes |= unsigned(flags[k]) << k;
  return votes << (threadIdx.x % 32 - own_lane());
}

#include "gpu.cu"

static void** arguments;

static void thread_body() {
  run_rung(*static_cast<Job*>(arguments[0]), *static_cast<char**>(arguments[1]),
           *static_cast<Index*>(arguments[2]));
  waits[own_lane()] = 0;
}

static void run_team(unsigned first) {
  constexpr size_t kStack = 1 << 18;
  static std::vector<char> stacks(JAXMAP_TEAM * kStack);
  for (int k = 0; k < JAXMAP_TEAM; ++k) {
    getcontext(&contexts[k]);
    contexts[k].uc_stack = {stacks.data() + k * kStack, 0, kStack};
    contexts[k].uc_link = &scheduler;
    makecontext(&contexts[k], thread_body, 0);
  }
  unsigned turn = first;
  do {
    // An irregular alternation, since barriers come in pairs.
    const bool reversed = __builtin_parity(++turn);
    for (int k = 0; k < JAXMAP_TEAM; ++k) {
      threadIdx.x = first + (reversed ? JAXMAP_TEAM - 1 - k : k);
      swapcontext(&scheduler, &contexts[own_lane()]);
    }
    for (int wait : waits)
      if (wait != waits[0]) failure = kPartedWays;
  } while (waits[0] && !failure);
}

extern "C" int emulate(unsigned blocks, unsigned threads, unsigned bytes, void** given) {
  if (bytes > kSharedLimit) return kSharedOverrun;
  gridDim.x = blocks, blockDim.x = threads, shared_bytes = bytes, arguments = given;
  failure = kNone;
  for (blockIdx.x = 0; blockIdx.x < blocks && !failure; ++blockIdx.x) {
    memset(shared_scratch, 0xff, sizeof shared_scratch);  // NaN wherever nothing is written
    for (unsigned first = 0; first < threads && !failure; first += JAXMAP_TEAM) run_team(first);
    for (unsigned k = 0; k < kGuard; ++k)
      if (shared_scratch[bytes + k] != char(0xff)) failure = kSharedOverrun;
  }
  return failure;
}
