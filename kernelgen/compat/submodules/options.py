"""`loopy.options`."""

from kernelgen.compat import Options

# Scripts set this. kernelgen prints no colours either way.
ALLOW_TERMINAL_COLORS = False

__all__ = ["ALLOW_TERMINAL_COLORS", "Options"]
