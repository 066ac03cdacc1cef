#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_max_threads() 1
#define omp_get_thread_num() 0
#endif

static inline int64_t kg_min_i64(int64_t a, int64_t b)
{
  return a < b ? a : b;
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
            for (int64_t x_dim_1 = 0; x_dim_1 < 16; ++x_dim_1) {
              x_fetch[16*x_dim_0 + x_dim_1] = x[(16*i_outer + x_dim_0)*m + 16*j_outer + x_dim_1];
            }
          }
          for (int64_t i_inner = 0; i_inner < 16; ++i_inner) {
            for (int64_t j_inner = 0; j_inner < 16; ++j_inner) {
              y[(16*j_outer + j_inner)*n + 16*i_outer + i_inner] = 2.0f * x_fetch[16*i_inner + j_inner];
            }
          }
        } else {
          for (int64_t x_dim_0 = 0; x_dim_0 <= kg_min_i64(15, n - 16*i_outer - 1); ++x_dim_0) {
            for (int64_t x_dim_1 = 0; x_dim_1 <= kg_min_i64(15, m - 16*j_outer - 1); ++x_dim_1) {
              x_fetch[16*x_dim_0 + x_dim_1] = x[(16*i_outer + x_dim_0)*m + 16*j_outer + x_dim_1];
            }
          }
          for (int64_t i_inner = 0; i_inner <= kg_min_i64(15, n - 16*i_outer - 1); ++i_inner) {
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
