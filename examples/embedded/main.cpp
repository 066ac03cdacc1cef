// A sine wave keeps its shape under the heat equation, and shrinks by a known factor in each step.
#include <cmath>
#include <cstdio>
#include <vector>

#include "physics.h"

int main() {
  const int n = 301, m = 203, steps = 50;
  const double rate = 0.2, x = M_PI / (n - 1), y = M_PI / (m - 1);
  std::vector<double> u(n * m), v(n * m);
  for (int i = 1; i < n - 1; ++i)
    for (int j = 1; j < m - 1; ++j) u[i * m + j] = std::sin(i * x) * std::sin(j * y);

  double before, after;
  if (norm(u.data(), n, m, &before)) return 1;
  for (int step = 0; step < steps; ++step) {
    if (heat(v.data(), u.data(), rate, n, m)) return 1;
    u.swap(v);
  }
  if (norm(u.data(), n, m, &after)) return 1;

  const double expected = std::pow(1 + rate * (2 * std::cos(x) + 2 * std::cos(y) - 4), steps);
  std::printf("shrunk to %.12f, expected %.12f\n", after / before, expected);
  return !(std::fabs(after / before - expected) < 1e-12);
}
