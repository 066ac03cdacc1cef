"""Compilers, devices, argument binding and the reference interpreter."""
