"""loopy's submodules, such as `loopy.version` and `loopy.symbolic`.

`kernelgen/__init__.py` appends this folder to its `__path__`, so `symbolic.py` is imported as `kernelgen.symbolic`.
Python would run a file a second time under its longer name, so no class is defined here: they are all imported.
The modules under a name that kernelgen uses too, such as `loopy.target.c`, are in `compat/shared_packages.py`.
"""

# The names of the modules in this folder.
NAMES = (
    "diagnostic", "expression", "kernel", "library", "match", "options", "preprocess", "schedule", "statistics",
    "symbolic", "translation_unit", "type_inference", "types", "version",
)  # fmt: skip
