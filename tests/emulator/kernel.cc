// Runs `gpu.cu` itself on a CPU, a block at a time. Each thread is a coroutine that gives way at
// every shuffle, vote and barrier, until all the threads that it names wait at one of the same
// kind. They take turns in changing order.
//
// To ThreadSanitizer each coroutine is a thread, and only a barrier orders their memory accesses.
#include <math.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include <new>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#else
#define __tsan_acquire(place)
#define __tsan_release(place)
#define __tsan_switch_to_fiber(fiber, flags)
#define __tsan_create_fiber(flags) nullptr
#define __tsan_get_current_fiber() nullptr
#endif
// The emulator's own state is no part of the program under test.
#define UNWATCHED __attribute__((no_sanitize_thread, noinline)) static

#define __CUDACC__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#undef __noinline__
#define __noinline__
#define __align__(bytes)
#define __launch_bounds__(...)
#define __ffs __builtin_ffs

enum Failure { kNone, kPartedWays = 1001, kWrongMask, kSharedOverrun, kMisaligned };
enum Wait { kRunning, kFinished, kWarpBarrier, kBlockBarrier, kVote, kShuffle };
constexpr unsigned kMostThreads = 256, kMostCopies = 256, kStack = 1 << 18;
constexpr unsigned kSharedLimit = 99 << 10, kGuard = 4096;

static struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;
extern "C" {
alignas(64) char shared_scratch[kSharedLimit + kGuard];
}

struct Copy {
  char* to;
  const char* from;
  int bytes;
};
static struct Thread {
  ucontext_t context;
  void* fiber;
  Wait wait;
  unsigned mask, copies;
  uint64_t posted, seen[32];
  bool any_posted;
  Copy pending[kMostCopies];
  // A thread may reach its next barrier before another has left the last, so two take turns.
  char clocks[2], *clock;
  unsigned barriers;
  alignas(64) char stack[kStack];
} threads[kMostThreads];
static ucontext_t scheduler;
static void* scheduler_fiber;
static Failure failure;

UNWATCHED Thread& give_way(Wait wait, unsigned mask, uint64_t value = 0) {
  Thread& own = threads[threadIdx.x];
  if (!(mask >> threadIdx.x % 32 & 1)) failure = kWrongMask;
  own.wait = wait, own.mask = mask, own.posted = value;
  const bool orders = wait == kWarpBarrier || wait == kBlockBarrier;
  if (orders) __tsan_release(own.clock = own.clocks + own.barriers++ % 2);
  __tsan_switch_to_fiber(scheduler_fiber, __tsan_switch_to_fiber_no_sync);
  swapcontext(&own.context, &scheduler);
  return own;
}

UNWATCHED void __syncwarp(unsigned mask) {
  const Thread& own = give_way(kWarpBarrier, mask);
  for (unsigned k = 0; k < 32; ++k)
    if (mask >> k & 1) __tsan_acquire(reinterpret_cast<char*>(own.seen[k]));
}
static char block_clocks[2];
UNWATCHED int __syncthreads_or(bool flag) {
  char* const clock = block_clocks + threads[threadIdx.x].barriers % 2;
  __tsan_release(clock);
  const bool any = give_way(kBlockBarrier, ~0u, flag).any_posted;
  __tsan_acquire(clock);
  return any;
}
static void __syncthreads() { __syncthreads_or(false); }
UNWATCHED unsigned __ballot_sync(unsigned mask, bool flag) {
  const Thread& own = give_way(kVote, mask, flag);
  unsigned votes = 0;
  for (unsigned k = 0; k < 32; ++k) votes |= (mask >> k & own.seen[k] & 1) << k;
  return votes;
}
UNWATCHED uint64_t shuffled(unsigned mask, uint64_t bits, unsigned source) {
  if (!(mask >> source & 1)) failure = kWrongMask;
  return give_way(kShuffle, mask, bits).seen[source];
}
template <class T>
static T __shfl_sync(unsigned mask, T value, int from, int width) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = shuffled(mask, bits, threadIdx.x % 32 / width * width + from % width);
  return memcpy(&value, &bits, sizeof value), value;
}
template <class T>
static T __shfl_xor_sync(unsigned mask, T value, int flip, int width) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ flip, width);
}
static long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
static double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

// A copy's target holds NaN from its start to its finish.
UNWATCHED void note_copy(char* to, const char* from, int bytes) {
  Thread& own = threads[threadIdx.x];
  if ((uintptr_t(to) | uintptr_t(from)) % bytes || own.copies == kMostCopies) failure = kMisaligned;
  own.pending[own.copies++ % kMostCopies] = {to, from, bytes};
}
UNWATCHED Copy next_copy() {
  Thread& own = threads[threadIdx.x];
  return own.copies ? own.pending[--own.copies] : Copy{};
}
template <int kBytes>
static void start_copy(void* to, const void* from) {
  for (int k = 0; k < kBytes / 4; ++k) static_cast<volatile int*>(to)[k] = -1;
  note_copy(static_cast<char*>(to), static_cast<const char*>(from), kBytes);
}
static void finish_copies() {
  for (Copy copy; (copy = next_copy()).bytes;)
    for (int k = 0; k < copy.bytes; k += 4)
      *reinterpret_cast<volatile int*>(copy.to + k) = *reinterpret_cast<const int*>(copy.from + k);
}

#define __shared__ static
#include JAXMAP_HEADER
#undef __shared__
#define __shared__
#include "gpu.cu"

static void** arguments;
static char started, finished;

UNWATCHED void thread_body() {
  __tsan_acquire(&started);
  run_rung(*static_cast<Job*>(arguments[0]), *static_cast<Launch*>(arguments[1]),
           *static_cast<char**>(arguments[2]));
  __tsan_release(&finished);
  threads[threadIdx.x].wait = kFinished;
  __tsan_switch_to_fiber(scheduler_fiber, __tsan_switch_to_fiber_no_sync);
  setcontext(&scheduler);
}

// Lets thread k go on, with those that it names, if they all wait with it.
UNWATCHED bool release(unsigned k) {
  const Wait wait = threads[k].wait;
  const unsigned mask = threads[k].mask, first = wait == kBlockBarrier ? 0 : k / 32 * 32;
  const unsigned count = wait == kBlockBarrier ? blockDim.x : 32;
  Thread* const group = threads + first;
  bool any = false;
  if (wait == kRunning || wait == kFinished) return false;
  for (unsigned i = 0; i < count; ++i) {
    if (!(mask >> i % 32 & 1)) continue;
    if (group[i].wait != wait || group[i].mask != mask) return false;
    any |= group[i].posted;
  }
  for (unsigned i = 0; i < count; ++i) {
    if (!(mask >> i % 32 & 1)) continue;
    group[i].wait = kRunning, group[i].any_posted = any;
    for (unsigned j = 0; j < 32 && wait != kBlockBarrier; ++j)
      group[i].seen[j] = wait == kWarpBarrier ? uintptr_t(group[j].clock) : group[j].posted;
  }
  return true;
}

UNWATCHED void run_block() {
  scheduler_fiber = __tsan_get_current_fiber();
  __tsan_release(&started);
  for (Thread* own = threads; own < threads + blockDim.x; ++own) {
    getcontext(&own->context);
    own->context.uc_stack.ss_sp = own->stack, own->context.uc_stack.ss_size = kStack;
    makecontext(&own->context, thread_body, 0);
    own->wait = kRunning, own->copies = own->barriers = 0;
    if (!own->fiber) own->fiber = __tsan_create_fiber(0);
  }
  bool going = true;
  for (unsigned turn = 0; going && !failure; ++turn) {
    // An irregular alternation, since barriers come in pairs.
    for (unsigned k = 0; k < blockDim.x; ++k) {
      threadIdx.x = __builtin_parity(turn) ? blockDim.x - 1 - k : k;
      if (threads[threadIdx.x].wait != kRunning) continue;
      __tsan_switch_to_fiber(threads[threadIdx.x].fiber, __tsan_switch_to_fiber_no_sync);
      swapcontext(&scheduler, &threads[threadIdx.x].context);
    }
    going = false;
    for (unsigned k = 0; k < blockDim.x; ++k) going |= release(k);
  }
  for (unsigned k = 0; k < blockDim.x && !failure; ++k)
    if (threads[k].wait != kFinished) failure = kPartedWays;
  __tsan_acquire(&finished);
}

extern "C" __attribute__((no_sanitize_thread)) int emulate(unsigned blocks, unsigned count,
                                                           unsigned bytes, void** given) {
  gridDim.x = blocks, blockDim.x = count, arguments = given;
  failure = count > JAXMAP_THREADS || count % 32 ? kWrongMask : kNone;
  for (blockIdx.x = 0; blockIdx.x < blocks && !failure; ++blockIdx.x) {
    memset(shared_scratch, 0xff, bytes + kGuard);  // NaN wherever nothing is written
    run_block();
    for (unsigned k = 0; k < kGuard; ++k)
      if (shared_scratch[bytes + k] != char(0xff)) failure = kSharedOverrun;
  }
  return failure;
}
