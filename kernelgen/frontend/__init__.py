"""Ways to write a kernel."""
