#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_max_threads() 1
#define omp_get_thread_num() 0
#endif
#if defined(__GNUC__) && !defined(__clang__)
/* gcc 12's loop distribution overlooks some dependences. */
#pragma GCC optimize("no-tree-loop-distribution", "no-tree-loop-distribute-patterns")
#endif

typedef float kg_f32x16 __attribute__((vector_size(64)));

static inline __attribute__((unused, always_inline)) void kg_store_f32x16(float *p, kg_f32x16 v)
{
  typedef float unaligned __attribute__((vector_size(64), aligned(4)));
  *(unaligned *)p = v;
}

static inline __attribute__((unused, always_inline)) kg_f32x16 kg_load_f32x16(const float *p)
{
  typedef float unaligned __attribute__((vector_size(64), aligned(4)));
  return *(const unaligned *)p;
}

/* `restrict` does not reach into an OpenMP region. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define KG_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define KG_INDEPENDENT _Pragma("GCC ivdep")
#endif

static inline int64_t kg_min_i64(int64_t a, int64_t b)
{
  return a < b ? a : b;
}

typedef int32_t kg_i32x16 __attribute__((vector_size(64)));

#ifndef __has_builtin /* gcc 9 */
#define __has_builtin(name) 0
#endif

static inline __attribute__((unused, always_inline)) void kg_store_if_f32x16(float *p, kg_f32x16 v, kg_i32x16 mask)
{
#if defined(__AVX512DQ__) && __has_builtin(__builtin_ia32_storeups512_mask)
  typedef int bits __attribute__((vector_size(64)));
  __builtin_ia32_storeups512_mask((float *)p, (kg_f32x16)v, __builtin_ia32_cvtd2mask512((bits)mask));
#else
  for (int k = 0; k < 16; ++k)
    if (mask[k]) p[k] = v[k];
#endif
}

static inline __attribute__((unused, always_inline)) float * kg_at_f32(const float *p, int64_t k)
{
  return (float *)((uintptr_t)p + (uintptr_t)k * sizeof *p);
}

static inline __attribute__((unused, always_inline)) kg_f32x16 kg_load_if_f32x16(const float *p, kg_i32x16 mask)
{
#if defined(__AVX512DQ__) && __has_builtin(__builtin_ia32_loadups512_mask)
  typedef int bits __attribute__((vector_size(64)));
  return (kg_f32x16)__builtin_ia32_loadups512_mask((float *)p, (kg_f32x16){0}, __builtin_ia32_cvtd2mask512((bits)mask));
#else
  kg_f32x16 v = {0};
  for (int k = 0; k < 16; ++k)
    if (mask[k]) v[k] = p[k];
  return v;
#endif
}

static inline __attribute__((unused, always_inline)) kg_i32x16 kg_lanes_below_i32x16(int64_t count)
{
  return (kg_i32x16)((kg_i32x16){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} < (int32_t)(count < 0 ? 0 : count > 16 ? 16 : count));
}

int transpose(int64_t m, int64_t n, const float *restrict x, float *restrict y)
{
  if (m >= 1) {
#ifdef _OPENMP
    #pragma omp parallel for collapse(2) schedule(static)
#endif
    for (int64_t i_outer = 0; i_outer <= ((n - 1) >> 4); ++i_outer) {
      for (int64_t j_outer = 0; j_outer <= ((m - 1) >> 4); ++j_outer) {
        _Alignas(64) float x_fetch[256];
        if (16*j_outer + 15 < m && 16*i_outer + 15 < n) {
          for (int64_t x_dim_0 = 0; x_dim_0 < 16; ++x_dim_0) {
            kg_store_f32x16(&x_fetch[16*x_dim_0], kg_load_f32x16(&x[(16*i_outer + x_dim_0)*m + 16*j_outer]));
          }
          for (int64_t i_inner = 0; i_inner < 16; ++i_inner) {
            KG_INDEPENDENT
            for (int64_t j_inner = 0; j_inner < 16; ++j_inner) {
              y[(16*j_outer + j_inner)*n + 16*i_outer + i_inner] = 2.0f * x_fetch[16*i_inner + j_inner];
            }
          }
        } else {
          for (int64_t x_dim_0 = 0; x_dim_0 <= kg_min_i64(15, n - 16*i_outer - 1); ++x_dim_0) {
            if (16*j_outer < m) {
              kg_store_if_f32x16(kg_at_f32(x_fetch, 16*x_dim_0), kg_load_if_f32x16(kg_at_f32(x, (16*i_outer + x_dim_0)*m + 16*j_outer), kg_lanes_below_i32x16(kg_min_i64(15, m - 16*j_outer - 1) + 1)), kg_lanes_below_i32x16(kg_min_i64(15, m - 16*j_outer - 1) + 1));
            }
          }
          for (int64_t i_inner = 0; i_inner <= kg_min_i64(15, n - 16*i_outer - 1); ++i_inner) {
            KG_INDEPENDENT
            for (int64_t j_inner = 0; j_inner <= kg_min_i64(15, m - 16*j_outer - 1); ++j_inner) {
              y[(16*j_outer + j_inner)*n + 16*i_outer + i_inner] = 2.0f * x_fetch[16*i_inner + j_inner];
            }
          }
        }
      }
    }
  }
  return 0;
}
