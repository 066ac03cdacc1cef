"""Facts about a kernel: accesses, order, types, shapes, bounds and liveness."""
