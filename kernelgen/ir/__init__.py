"""The kernel form: expressions, instructions, data and matching."""
