// Runs unchanged CUDA source on the CPU: one fiber for each thread, and a switch at each barrier.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)

static struct { unsigned x, y, z; } threadIdx, blockIdx, gridDim;

static float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

// Fibers never interrupt each other, so these need no locks.
#define KG_ATOMIC(name, update) \
  template <class T> T name(T *p, T v) { const T old = *p; *p = update; return old; }
KG_ATOMIC(atomicAdd, old + v)
KG_ATOMIC(atomicMin, v < old ? v : old)
KG_ATOMIC(atomicMax, v > old ? v : old)
KG_ATOMIC(atomicAnd, old & v)
KG_ATOMIC(atomicOr, old | v)
KG_ATOMIC(atomicXor, old ^ v)
template <class T> T atomicCAS(T *p, T expected, T v) { const T old = *p; *p = old == expected ? v : old; return old; }

// Every kernel of the tests compiles this, so it does without the C++ library.
namespace kg_fibers {
struct Fiber { ucontext_t context; unsigned number; bool is_done; char stack[1 << 17]; };
static ucontext_t scheduler;
static Fiber *running;
static void (*entry)();
static const char *packed;

// Returns whether all threads of the block reach each barrier.
static bool run_block(void (*body)(), Fiber *fibers, const unsigned *block, bool backwards) {
  const unsigned threads = block[0] * block[1] * block[2];
  for (unsigned t = 0; t < threads; ++t) {
    getcontext(&fibers[t].context);
    fibers[t].number = t;
    fibers[t].is_done = false;
    fibers[t].context.uc_stack = {fibers[t].stack, 0, sizeof fibers[t].stack};
    fibers[t].context.uc_link = &scheduler;
    makecontext(&fibers[t].context, body, 0);
  }
  unsigned done = 0;
  while (!done)
    for (unsigned k = 0; k < threads; ++k) {
      const unsigned t = backwards ? threads - 1 - k : k;
      threadIdx = {t % block[0], t / block[0] % block[1], t / block[0] / block[1]};
      running = &fibers[t];
      swapcontext(&scheduler, &running->context);
      done += running->is_done;
    }
  return done == threads;
}

static bool run_grid(void (*body)(), const unsigned *grid, const unsigned *block, bool backwards) {
  const unsigned blocks = grid[0] * grid[1] * grid[2];
  Fiber *fibers = (Fiber *)malloc(sizeof(Fiber) * block[0] * block[1] * block[2]);
  gridDim = {grid[0], grid[1], grid[2]};
  bool is_sound = true;
  for (unsigned turn = 0; turn < blocks && is_sound; ++turn) {
    const unsigned b = backwards ? blocks - 1 - turn : turn;
    blockIdx = {b % grid[0], b / grid[0] % grid[1], b / grid[0] / grid[1]};
    is_sound = run_block(body, fibers, block, backwards);
  }
  free(fibers);
  return is_sound;
}

template <class T> static size_t end_of(size_t offset) { return (offset + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T); }

template <class T> static T take(size_t &offset) {
  T value;
  offset = end_of<T>(offset);
  memcpy(&value, packed + offset - sizeof value, sizeof value);
  return value;
}

template <class... T> static void run_thread() {
  // Only braces evaluate arguments in their order.
  struct Call { Call(T... values) { ((void (*)(T...))entry)(values...); } };
  size_t offset = 0;
  Call{take<T>(offset)...};
  running->is_done = true;
}

// Returns 1 if only some threads of a block reach a barrier, and 2 if the arguments have another size.
template <class... T>
static int launch(void (*kernel)(T...), const char *arguments, size_t size, const unsigned *grid, const unsigned *block, bool backwards) {
  size_t offset = 0;
  ((offset = end_of<T>(offset)), ...);
  if (offset != size) return 2;
  entry = (void (*)())kernel;
  packed = arguments;
  return !run_grid(run_thread<T...>, grid, block, backwards);
}
}

static void __syncthreads() { swapcontext(&kg_fibers::running->context, &kg_fibers::scheduler); }

// kernelgen shuffles only where all threads of a block do, so barriers can stand for the lock step of a warp.
template <class T> static T __shfl_down_sync(unsigned, T value, unsigned distance) {
  static T offered[1024];
  const unsigned thread = kg_fibers::running->number;
  offered[thread] = value;
  __syncthreads();
  if (thread % 32 + distance < 32) value = offered[thread + distance];
  __syncthreads();
  return value;
}
