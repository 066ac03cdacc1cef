"""Versions for several CPUs in one C file: what keeps their code apart, and the test that picks one."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from kernelgen.runtime.cpus import Cpu
from kernelgen.tools.offline.layout import c_function

ONLY_X86 = '#ifndef __x86_64__\n#error "This file has versions for x86-64 CPUs only."\n#endif'
# The function that returns the position of the running CPU's version.
PICK = "kg_pick_cpu"
# The start of a function's definition.
_FUNCTION = re.compile(r"^(?=static [^=\n]*\)$)", re.M)


def label(cpu: Cpu) -> str:
    """Return a CPU's name as a part of an identifier."""
    return cpu.name.replace("-", "_")


def attributes(cpu: Cpu) -> str:
    """Return what stands in front of each function of a CPU's version."""
    return f"KG_FOR_{label(cpu).upper()} " if cpu.features else ""


def attribute_macro(cpu: Cpu) -> str:
    """Define the macro that lets a function use a CPU's instructions, whatever flags the file is built with."""
    if not cpu.features:
        return ""
    start, features = f"#define {attributes(cpu)}__attribute__(( \\\n    target(", ",".join(cpu.features)
    if cpu.vector_bytes < 64:
        return f'{start}"{features}")))'
    # Each compiler has its own way to use the whole width of AVX-512.
    for_clang, for_gcc = (
        f'"{features}"), \\\n    min_vector_width(512)',
        f'"{features}", \\\n    "prefer-vector-width=512")',
    )
    return f"#ifdef __clang__\n{start}{for_clang}))\n#else\n{start}{for_gcc}))\n#endif"


def _only_starts_threads(helper: str) -> bool:
    """Return whether a helper is one that shares out loops, which all versions can use."""
    return "#pragma omp parallel" in helper


class VersionText:
    """Rewrites the text of one CPU's version, so that it has helpers of its own, built for that CPU."""

    def __init__(self, cpu: Cpu, definitions: Mapping[str, str], subroutines: Sequence[str]) -> None:
        self.cpu = cpu
        self.own_names = set(subroutines)
        # Each definition comes after those that it uses.
        for name, text in definitions.items():
            if (_FUNCTION.search(text) and not _only_starts_threads(text)) or self.renamed(text) != text:
                self.own_names.add(name)

    def renamed(self, text: str) -> str:
        suffix = f"_{label(self.cpu)}"
        return re.sub(r"\w+", lambda word: word[0] + suffix * (word[0] in self.own_names), text)

    def helper(self, text: str) -> str:
        """Return a helper's definition. No attribute defines a macro such as `__AVX2__`, so those tests are settled."""
        for feature in self.cpu.features:
            text = text.replace(f"__{feature.upper().replace('.', '_')}__", "__x86_64__")
        return text if _only_starts_threads(text) else _FUNCTION.sub(attributes(self.cpu), self.renamed(text))


def picker(cpus: Sequence[Cpu]) -> str:
    """Define PICK for CPUs in the order of `versions_for`."""
    lines = ["__builtin_cpu_init();"]
    for position, (cpu, following) in enumerate(pairwise(cpus)):
        # The last version for some instructions takes every CPU that has them.
        wanted = cpu.features + cpu.marks if following.features == cpu.features else cpu.features
        lines.append(f"if ({' && '.join(f'KG_HAS({feature})' for feature in wanted)}) return {position};")
    lines.append(f"return {len(cpus) - 1};")
    macro = "#define KG_HAS(feature) __builtin_cpu_supports(#feature)"
    return "\n".join([macro, c_function(f"static int {PICK}", (), lines)])


def namer(symbol: str, cpus: Sequence[Cpu]) -> str:
    """Define the public function that returns the name of the running CPU's version."""
    names = ", ".join(f'"{cpu.name}"' for cpu in cpus)
    lines = [f"static const char *const names[] = {{{names}}};", f"return names[{PICK}()];"]
    return c_function(f"const char *{symbol}", (), lines)
