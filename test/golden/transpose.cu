/* groups: (((m - 1) >> 4) + 1, ((n - 1) >> 4) + 1, 1); lanes: (16, 16, 1) */
extern "C" __global__ void __launch_bounds__(256) transpose(long long m, long long n, const float *__restrict__ x, float *__restrict__ y)
{
  __shared__ __align__(16) float x_fetch[256];
  for (long long group_1 = (long long)blockIdx.y; group_1 <= ((n - 1) >> 4); group_1 += gridDim.y) {
    for (long long group_0 = (long long)blockIdx.x; group_0 <= ((m - 1) >> 4); group_0 += gridDim.x) {
      {
        const long long i_outer = group_1;
        const long long j_outer = group_0;
        if (16*j_outer + 15 < m && 16*i_outer + 15 < n) {
          const long long x_dim_0 = (long long)threadIdx.y;
          const long long x_dim_1 = (long long)threadIdx.x;
          x_fetch[16*x_dim_0 + x_dim_1] = x[(16*i_outer + x_dim_0)*m + 16*j_outer + x_dim_1];
        } else {
          const long long x_dim_0 = (long long)threadIdx.y;
          if (x_dim_0 + 16*i_outer < n) {
            const long long x_dim_1 = (long long)threadIdx.x;
            if (x_dim_1 + 16*j_outer < m) {
              x_fetch[16*x_dim_0 + x_dim_1] = x[(16*i_outer + x_dim_0)*m + 16*j_outer + x_dim_1];
            }
          }
        }
        __syncthreads();
        if (16*j_outer + 15 < m && 16*i_outer + 15 < n) {
          const long long i_inner = (long long)threadIdx.x;
          const long long j_inner = (long long)threadIdx.y;
          y[(16*j_outer + j_inner)*n + 16*i_outer + i_inner] = 2.0f * x_fetch[16*i_inner + j_inner];
        } else {
          const long long i_inner = (long long)threadIdx.x;
          if (i_inner + 16*i_outer < n) {
            const long long j_inner = (long long)threadIdx.y;
            if (j_inner + 16*j_outer < m) {
              y[(16*j_outer + j_inner)*n + 16*i_outer + i_inner] = 2.0f * x_fetch[16*i_inner + j_inner];
            }
          }
        }
      }
      __syncthreads();
    }
  }
}
