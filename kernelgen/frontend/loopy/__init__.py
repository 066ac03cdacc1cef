"""The front end for real loopy programs. Only this package, and the executors in `compat`, import loopy."""
