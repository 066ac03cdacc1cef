"""Kernels as text: domains and instructions."""
