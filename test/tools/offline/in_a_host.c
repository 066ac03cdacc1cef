/* Calls the functions of builds.py, and compares with plain loops. With TEAM, a whole team makes each call too. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "builds.h"

#define EXPECT(test) ((test) ? (void)0 : (printf("line %d: %s\n", __LINE__, #test), exit(1)))
#define EACH(i, n) for (int64_t i = 0; i < (n); ++i)
enum { BINS = 1 << 16, KEYS = 300007 };
static int team;

#ifdef WORKSPACE
/* The workspace has an odd address, and ends where its allocation does. */
#define CALL(status, bytes, f, ...) { \
    static char *room; \
    const int64_t size = bytes; \
    _Pragma("omp single") room = memset(malloc((size_t)size + 1), 0xFF, (size_t)size + 1); \
    if (size) EXPECT(f(__VA_ARGS__, room + 1, size - 1) == 1 && f(__VA_ARGS__, NULL, size) == 1); \
    EXPECT(status f(__VA_ARGS__, room + 1, size)); \
    _Pragma("omp single") free(room); \
  }
#else
#define CALL(status, bytes, f, ...) { EXPECT(status f(__VA_ARGS__)); }
#endif
#define BY_ALL(...) if (team) { _Pragma("omp parallel num_threads(team)") __VA_ARGS__ } else { __VA_ARGS__ }

static double *numbers(int64_t n) {
  double *x = malloc((size_t)(n + 1) * sizeof *x);
  EACH(i, n) x[i] = (double)(i * 7 % 11);
  return x;
}

static void products(int64_t n) {
  double *a = numbers(n * n), *c = numbers(n * n), *x = numbers(3 * n * n);
  BY_ALL(CALL(!, multiply_workspace_bytes(n), multiply, a, a, c, n))
  EACH(i, n) EACH(j, n) {
    double total = a[i * n + j];
    EACH(k, n) total += a[i * n + k] * a[k * n + j];
    EXPECT(c[i * n + j] == total);
  }
  BY_ALL(CALL(!, count_workspace_bytes(n), count, n, x))
  EACH(i, n) EACH(j, 3) EACH(k, n) {
    const int64_t at = (3 * i + j) * n + k;
    EXPECT(x[at] == at * 7 % 11 + (i >= 1 && k >= 2 ? 100 * i + 10 * j + k : 0));
  }
  free(a), free(c), free(x);
}

static void scatters(int64_t n) {
  static int64_t keys[KEYS];
  double *bins = numbers(BINS), *expected = numbers(BINS);
  EACH(i, n) keys[i] = i * 31 % BINS;
  BY_ALL(CALL(!, histogram_workspace_bytes(n, 64), histogram, keys, bins, n < 2 ? n : 2, 64))
  BY_ALL(CALL(!, histogram_workspace_bytes(n, BINS), histogram, keys, bins, n, BINS))
  BY_ALL(CALL(!, place_workspace_bytes(n, BINS), place, keys, bins, n, BINS))
  EACH(i, n) expected[keys[i]] += 1 + (i < 2);
  EACH(i, n) {
    int64_t total = 0;
    EACH(k, 32) total += (i + k) % 5;
    expected[keys[i]] = 0.5 * expected[keys[i]] + (double)total;
  }
  EACH(i, BINS) EXPECT(bins[i] == expected[i]);
  if (n) {
    keys[n - 1] = BINS;
    BY_ALL(CALL(3 ==, histogram_workspace_bytes(n, BINS), histogram, keys, bins, n, BINS))
  }
  free(bins), free(expected);
}

static void sums(int64_t n) {
  double *x = numbers(n), *old = numbers(n), total = 0;
  EACH(i, n) total += exp(-(i && i < n - 1 ? (old[i - 1] + 2 * old[i] + old[i + 1]) / 4 : old[i]));
  BY_ALL({
    double own = -1;
    CALL(!, smooth_workspace_bytes(n), smooth, x, n, &own)
    EXPECT(fabs(own - total) <= 1e-9 * total);
  })
  BY_ALL(CALL(!, middle_workspace_bytes(n), middle, n, old, &total))
  EXPECT(total == (n % 2 ? old[n / 2] : -1));
  free(x), free(old);
}

int main(void) {
#ifdef TEAM
  const int teams[] = {0, 1, 5};
#else
  const int teams[] = {0};
#endif
  EACH(k, (int)(sizeof teams / sizeof *teams)) {
    team = teams[k];
    products(0), products(1), products(101);
    scatters(0), scatters(1), scatters(BINS - 3), scatters(KEYS);
    sums(0), sums(1), sums(KEYS);
  }
#ifdef VERSIONS
  puts(builds_cpu());
#endif
}
