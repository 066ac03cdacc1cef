"""Sphinx's settings. `make doc` builds the manual."""

from kernelgen import __version__ as release  # noqa: F401

project = "kernelgen"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 3
autodoc_typehints = "none"
# Docstrings mark code as Markdown does.
default_role = "code"
html_show_copyright = False
