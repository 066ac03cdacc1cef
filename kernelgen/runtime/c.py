"""Kernels compiled for the CPU."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from kernelgen.analysis.narrowing import narrowings
from kernelgen.analysis.types import infer_types
from kernelgen.codegen.finite_checks import NonFiniteFault
from kernelgen.codegen.nodes import FIRST_CHECK, Program
from kernelgen.codegen.pipeline import Machine, generate
from kernelgen.errors import ArgumentError, KernelgenError, NonFiniteError
from kernelgen.ir.data import ArrayArgument, Scalar
from kernelgen.ir.faults import Fault
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import NumType
from kernelgen.runtime import host
from kernelgen.runtime.binding import Binding, Number, canonical_dtype
from kernelgen.runtime.c_compiler import Compiler, compiler_flags
from kernelgen.runtime.c_entry import FACTORY, HOT, KERNEL, EntryWriter, Returned, entry_state
from kernelgen.runtime.c_guard import AFTER_PROBE, NOT_INLINED, NOT_RUN, PROBE, GuardedCall
from kernelgen.runtime.c_library import Library
from kernelgen.runtime.executable import Entry, Executable, allocator
from kernelgen.runtime.faults import Hot, NotRun, fault_error
from kernelgen.support.cache import cached
from kernelgen.target.c import uses_threads
from kernelgen.target.interrupts import TAKE_MESSAGE, InterruptiblePrinter

_OWN_SYMBOLS = (KERNEL, PROBE, AFTER_PROBE)


@dataclass(frozen=True)
class CSource:
    """The C source of one version, with what its calls need to know. It is kept in the disk cache."""

    code: str
    uses_threads: bool
    checks: tuple[Fault, ...]
    # The names of the sizes that the entry reports with a fault.
    sizes: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class CEntryRecipe:
    """All that it takes to load one entry, in this process or another."""

    kernel_name: str
    source: CSource
    flags: list[str]
    args: list[ArrayArgument | Scalar]
    options: dict[str, object]
    make_result: Callable[..., object]

    def load(self) -> Entry:
        library = Compiler.find().load(self.source.code, self.flags)
        return self.entry_in(library)

    def entry_in(self, library: Library) -> Entry:
        has_message = any(isinstance(fault, NonFiniteFault) for fault in self.source.checks)
        fail = functools.partial(self._fail, library if has_message else None)
        return library.entry(FACTORY, entry_state(self.args, self.options, self.make_result, fail))

    def _fail(self, library: Library | None, status: int, index: int = 0, *sizes: int) -> None:
        if status == NOT_RUN:
            raise NotRun(f"kernel {self.kernel_name!r} was not run")
        if status == HOT:
            raise Hot(f"kernel {self.kernel_name!r} was not run")
        if library and status >= FIRST_CHECK and isinstance(self.source.checks[status - FIRST_CHECK], NonFiniteFault):
            message = cast("bytes", library.function(TAKE_MESSAGE, ctypes.c_char_p)())
            # The C library shows the sign of a NaN, which means nothing.
            raise NonFiniteError(message.decode(errors="replace").replace(" -nan\n", " nan\n").rstrip())
        if status >= FIRST_CHECK:
            sizes_by_name = dict(zip(self.source.sizes, sizes, strict=True))
            raise fault_error(self.kernel_name, self.source.checks[status - FIRST_CHECK], index, sizes_by_name)
        raise KernelgenError(f"kernel {self.kernel_name!r} cannot allocate its temporaries. Nothing was written.")


def cpu_machine(kernel: KernelIR) -> Machine:
    """Return the CPU to generate code for. The kernel's options may set its vector width."""
    return Machine(kernel.options.vector_bytes or host.vector_bytes())


class CExecutable(Executable):
    """Compiles a shared library for each combination of dtypes, and calls it through its entry (see `c_entry`)."""

    target = "c"
    # What the entry returns. None stands for all outputs.
    _returned: Returned | None = None
    _repeated_loops: frozenset[str] = frozenset()

    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self._libraries: dict[str, tuple[Library, CSource]] = {}
        self._entries: dict[object, tuple[Entry, CEntryRecipe]] = {}
        self._prepare()

    def _prepare(self) -> None:
        """Find the compiler, and build the kernel at once if it declares all its dtypes."""
        self._compiler = Compiler.find()
        if (types := self._declared_types()) is not None:
            self._entry(types, {})

    def generate_source(self, types: Mapping[str, NumType]) -> CSource:
        """Generate the kernel and its entry, for the types of all arguments."""
        args = self._typed_args(types)
        protected = self._protected_arrays()
        checks_finite = self.kernel.options.checks_finite
        repeated_loops = frozenset() if checks_finite else self._repeated_loops
        checking = replace(self._checking(), kept=protected, repeated_loops=repeated_loops, checks_finite=checks_finite)
        program = generate(self.kernel, args, cpu_machine(self.kernel), checking)
        printer = self._printer(program)
        narrowed = sorted(narrowings(self.kernel.written, infer_types(self.kernel.written, types)), key=repr)
        positions = [k for k, arg in enumerate(args) if arg.name in protected and not program.undoes_failures]
        may_decline = self._returned is not None and not checks_finite
        guard = GuardedCall(printer, positions, may_decline) if program.checks else None
        entry = EntryWriter(printer, self.contract, args[: len(types)], narrowed, self._returned, guard).text()
        code = printer.source(KERNEL, NOT_INLINED, entry).code
        if self.kernel.options.is_debug and self.kernel.name.isascii() and self.kernel.name.isidentifier():
            code = f"#define {KERNEL} {KERNEL}_{self.kernel.name}\n{code}"
        return CSource(code, uses_threads(program), program.checks, tuple(sorted(program.integers)), program.notes)

    def _printer(self, program: Program) -> InterruptiblePrinter:
        return InterruptiblePrinter(program)

    def _protected_arrays(self) -> frozenset[str]:
        """Return the arrays that a failing call must leave as they were."""
        return self.kernel.written.written_variables.intersection(self.kernel.arg_dict)

    def _source(self, types: Mapping[str, NumType]) -> CSource:
        """Return the source for these types, from the disk cache if it is there."""
        version = repr(list(types.items())), cpu_machine(self.kernel).vector_bytes, repr(self._returned)
        key = ("c", self._fingerprint, *version, sorted(self._repeated_loops))
        return cached(key, lambda: self.generate_source(types))

    def _library(self, types: Mapping[str, NumType]) -> tuple[Library, CSource]:
        """Return the loaded library for these types, with its source."""
        key = repr(list(types.items()))
        if key not in self._libraries:
            generated = self._source(types)
            self._record_version(types, generated.notes, generated.code)
            flags = compiler_flags(self.kernel.options, generated.uses_threads)
            if self.kernel.options.is_debug:
                library = self._compiler.load_for_debugging(generated.code, flags, self.kernel.name)
            else:
                library = self._compiler.load(generated.code, flags)
            self._libraries[key] = library, generated
        return self._libraries[key]

    def _entry_options(self, types: Mapping[str, NumType], given: Mapping[str, NumType]) -> dict[str, object]:
        """Return an allocator for each output that may be left out, and True for each scalar that may be Python's."""
        options: dict[str, object] = {}
        for arg in self.contract.arrays:
            # An output whose dtype was not given follows the others', so leaving it out cannot change the version.
            if arg.name in self.contract.allocatable and arg.name not in given:
                make = np.empty if arg.name in self.contract.overwritten else np.zeros
                options[arg.name] = allocator(arg, canonical_dtype(types[arg.name].dtype), make)
        for name, type_ in types.items():
            if name not in self.kernel.arrays and (type_.weak or name not in given):
                options[name] = True
        return options

    def _result_maker(self) -> Callable[..., object]:
        """Return the function that makes a call's result from several outputs, or from none."""
        return self.binder.result_type or type(None)

    def _entry(self, types: Mapping[str, NumType], given: Mapping[str, NumType]) -> Entry:
        """Return the entry for calls with these types, and add a new one to the `shortcuts`."""
        key = tuple(types.values()), frozenset(given)
        if key in self._entries:
            return self._entries[key][0]
        library, generated = self._library(types)
        args = self._typed_args(types)[: len(types)]
        flags, options = compiler_flags(self.kernel.options, generated.uses_threads), self._entry_options(types, given)
        recipe = CEntryRecipe(self.kernel.name, generated, flags, args, options, self._result_maker())
        entry = recipe.entry_in(library)
        self._entries[key] = entry, recipe
        self.shortcuts = (entry, *self.shortcuts)
        return entry

    def _run_on_host(self, binding: Binding, arrays: Mapping[str, np.ndarray], scalars: Mapping[str, Number]) -> None:
        values: dict[str, object] = {**scalars, **{name: binding.sizes[name] for name in self.kernel.parameters}}
        values |= {name: np.asarray(array).view(canonical_dtype(array.dtype)) for name, array in arrays.items()}
        values |= {name: binding.types[name].dtype.type(v) for name, v in scalars.items() if isinstance(v, np.generic)}
        self._call_entry(self._entry(binding.types, binding.given), values)

    def _call_entry(self, entry: Entry, values: dict[str, object]) -> object:
        """Call an entry with arguments that the binder has checked, which the third argument tells it."""
        result = entry((), values, True)
        if result is NotImplemented:
            raise ArgumentError(f"kernel {self.kernel.name!r}: the compiled code does not take these arguments")
        return result


class UnbuiltExecutable(CExecutable):
    """A kernel that only gives its code. It builds and loads no library, so it cannot be called."""

    def _prepare(self) -> None:
        pass

    def assembly(self) -> str:
        """Return the listing of the kernel's own functions, as calls run them. All dtypes must be declared."""
        types = infer_types(self.kernel.written, {})
        generated = self.generate_source({name: types[name] for name in self.kernel.arg_dict})
        flags = compiler_flags(self.kernel.options, generated.uses_threads)
        return Compiler.find().assembly(generated.code, flags, lambda symbol: any(s in symbol for s in _OWN_SYMBOLS))
