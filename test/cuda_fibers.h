// Runs unchanged CUDA source on the CPU: one fiber for each thread, and a switch at each barrier.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <tuple>
#include <vector>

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

namespace kg_fibers {
struct Fiber { ucontext_t context; bool is_done; char stack[1 << 17]; };
static ucontext_t scheduler;
static Fiber *running;
static std::function<void()> body;

template <class T> T take(const char *arguments, size_t &offset) {
  T value;
  offset = (offset + alignof(T) - 1) / alignof(T) * alignof(T);
  memcpy(&value, arguments + offset, sizeof value);
  offset += sizeof value;
  return value;
}

// Returns 1 if only some threads of a block reach a barrier, and 2 if the arguments have another size.
template <class... T>
int launch(void (*kernel)(T...), const char *arguments, size_t size, const unsigned *grid, const unsigned *block, bool backwards) {
  size_t offset = 0;
  std::tuple<T...> values{take<T>(arguments, offset)...};
  if (offset != size) return 2;
  body = [&] { std::apply(kernel, values); running->is_done = true; };
  const unsigned threads = block[0] * block[1] * block[2], blocks = grid[0] * grid[1] * grid[2];
  gridDim = {grid[0], grid[1], grid[2]};
  static std::vector<Fiber> fibers;
  fibers.resize(std::max<size_t>(threads, fibers.size()));
  for (unsigned turn = 0; turn < blocks; ++turn) {
    const unsigned b = backwards ? blocks - 1 - turn : turn;
    blockIdx = {b % grid[0], b / grid[0] % grid[1], b / grid[0] / grid[1]};
    for (unsigned t = 0; t < threads; ++t) {
      getcontext(&fibers[t].context);
      fibers[t].is_done = false;
      fibers[t].context.uc_stack = {fibers[t].stack, 0, sizeof fibers[t].stack};
      fibers[t].context.uc_link = &scheduler;
      makecontext(&fibers[t].context, [] { body(); }, 0);
    }
    for (unsigned done = 0; done < threads;) {
      for (unsigned k = 0; k < threads; ++k) {
        const unsigned t = backwards ? threads - 1 - k : k;
        threadIdx = {t % block[0], t / block[0] % block[1], t / block[0] / block[1]};
        running = &fibers[t];
        swapcontext(&scheduler, &running->context);
        done += running->is_done;
      }
      if (done % threads) return 1;
    }
  }
  return 0;
}
}

static void __syncthreads() { swapcontext(&kg_fibers::running->context, &kg_fibers::scheduler); }
