"""`jit`: a function that picks or compiles a version of itself at each call."""
