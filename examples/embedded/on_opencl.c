/* The same kernels on the first OpenCL device that can build them, through their emitted launchers. */
#include <math.h>
#include <stdio.h>

#include "physics.h"

enum { n = 67, m = 45 };

static int run(cl_context context, cl_command_queue queue, cl_program program) {
  static double u[n][m];
  const double rate = 0.2, x = acos(-1) / (n - 1), y = acos(-1) / (m - 1);
  for (int i = 1; i < n - 1; ++i)
    for (int j = 1; j < m - 1; ++j) u[i][j] = sin(i * x) * sin(j * y);
  cl_mem from = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof u, u, NULL);
  cl_mem to = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof u, u, NULL);

  double before, after;
  if (heat(queue, program, to, from, rate, n, m)) return 1;
  if (norm(queue, program, from, n, m, &before) || norm(queue, program, to, n, m, &after)) return 1;
  const double expected = 1 + rate * (2 * cos(x) + 2 * cos(y) - 4);
  printf("shrunk to %.12f, expected %.12f\n", after / before, expected);

  /* The bump halves in each sweep. The launcher reads the change back to know when to stop. */
  double line[] = {0, 1, 0};
  cl_mem bump = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof line, line, NULL);
  int64_t sweeps;
  if (relax(queue, program, bump, 1e-3, 3, &sweeps)) return 1;
  printf("relaxed in %d sweeps\n", (int)sweeps);
  return !(fabs(after / before - expected) < 1e-12 && sweeps == 10);
}

int main(void) {
  cl_platform_id platforms[8];
  cl_uint count = 0;
  clGetPlatformIDs(8, platforms, &count);
  for (cl_uint k = 0; k < count && k < 8; ++k) {
    cl_device_id device;
    cl_int error = clGetDeviceIDs(platforms[k], CL_DEVICE_TYPE_ALL, 1, &device, NULL);
    cl_context context = error ? NULL : clCreateContext(NULL, 1, &device, NULL, NULL, &error);
    cl_program program = error ? NULL : physics_build(context, device, &error);
    if (!error) return run(context, clCreateCommandQueue(context, device, 0, NULL), program);
  }
  fprintf(stderr, "no OpenCL device could build the kernels\n");
  return 1;
}
