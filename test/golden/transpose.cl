#ifdef POCL_DEVICE_ADDRESS_BITS
/* PoCL cannot compile a branch that directly follows a barrier. */
#define kg_resume() __asm__ volatile("")
#else
#define kg_resume()
#endif

/* groups: (((m - 1) >> 4) + 1, ((n - 1) >> 4) + 1, 1); lanes: (16, 16, 1) */
__kernel __attribute__((reqd_work_group_size(16, 16, 1)))
void transpose(long m, long n, __global const float *restrict x, __global float *restrict y)
{
  __local float x_fetch[256];
  const long i_outer = (long)get_group_id(1);
  const long j_outer = (long)get_group_id(0);
  if (16*j_outer + 15 < m && 16*i_outer + 15 < n) {
    const long x_dim_0 = (long)get_local_id(1);
    const long x_dim_1 = (long)get_local_id(0);
    x_fetch[16*x_dim_0 + x_dim_1] = x[(16*i_outer + x_dim_0)*m + 16*j_outer + x_dim_1];
  } else {
    const long x_dim_0 = (long)get_local_id(1);
    if (x_dim_0 + 16*i_outer < n) {
      const long x_dim_1 = (long)get_local_id(0);
      if (x_dim_1 + 16*j_outer < m) {
        x_fetch[16*x_dim_0 + x_dim_1] = x[(16*i_outer + x_dim_0)*m + 16*j_outer + x_dim_1];
      }
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE); kg_resume();
  if (16*j_outer + 15 < m && 16*i_outer + 15 < n) {
    const long i_inner = (long)get_local_id(0);
    const long j_inner = (long)get_local_id(1);
    y[(16*j_outer + j_inner)*n + 16*i_outer + i_inner] = 2.0f * x_fetch[16*i_inner + j_inner];
  } else {
    const long i_inner = (long)get_local_id(0);
    if (i_inner + 16*i_outer < n) {
      const long j_inner = (long)get_local_id(1);
      if (j_inner + 16*j_outer < m) {
        y[(16*j_outer + j_inner)*n + 16*i_outer + i_inner] = 2.0f * x_fetch[16*i_inner + j_inner];
      }
    }
  }
}
