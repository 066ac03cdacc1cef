"""The entry: a Python function written in C, which checks the arguments and runs the kernel without the GIL.

It takes only calls that need no conversion. For any other it returns NotImplemented, and
`binding` then converts the arguments or says what is wrong. It uses CPython's stable ABI,
declared here, so that no Python headers are needed.

It is called with a tuple and a dict of arguments, and with a third object if `binding` has checked them.
"""

from __future__ import annotations

import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernelgen.analysis.contract import EXTENT, Contract
from kernelgen.analysis.narrowing import Narrowing
from kernelgen.codegen.nodes import Buffer
from kernelgen.ir.data import ArrayArgument, Scalar
from kernelgen.ir.expr import Expr, variables
from kernelgen.runtime.binding import canonical_dtype
from kernelgen.runtime.c_guard import GuardedCall, estimated_work
from kernelgen.runtime.c_signals import SIGNAL_SUPPORT, main_thread_address
from kernelgen.runtime.sizes import contract_shape
from kernelgen.support.config import LARGEST_SIZE
from kernelgen.target.c import CPrinter
from kernelgen.target.checks import REPORT
from kernelgen.target.statements import indented

FACTORY = "kg_make_entry"
KERNEL = "kg_kernel"
# An object's header ends with its type. Before that stands one reference count, or several words without the GIL.
COUNT_WORDS = object.__basicsize__ // np.dtype(np.intp).itemsize - 1
# Without the GIL, threads cannot share what an entry remembers.
_STATIC = "static _Thread_local" if sysconfig.get_config_var("Py_GIL_DISABLED") else "static"

_SUPPORT = """
/* What follows is mostly calls into Python. Optimising it would take longer than all the rest. */
#ifdef __clang__
#pragma clang optimize off
#else
#pragma GCC optimize("O0")
#endif
typedef struct kg_object { intptr_t counts[KG_COUNT_WORDS]; struct kg_object *type; } kg_object;
typedef struct {
  char *start; kg_object *owner; intptr_t bytes, itemsize; int readonly, rank;
  char *format; intptr_t *shape, *strides, *suboffsets; void *internal;
} kg_view;
/* The start of NumPy's PyArrayObject, which is a part of its ABI. */
typedef struct {
  kg_object head; char *start; int rank; intptr_t *shape, *strides; kg_object *base, *dtype; unsigned flags;
} kg_ndarray;
typedef struct { const char *name; void *function; int flags; const char *doc; } kg_method;
extern kg_object *PyCFunction_NewEx(kg_method *, kg_object *, kg_object *), *PyTuple_GetItem(kg_object *, intptr_t),
  *PyTuple_New(intptr_t), *PyDict_GetItem(kg_object *, kg_object *), *PyTuple_Pack(intptr_t, ...),
  *PyObject_CallFunctionObjArgs(kg_object *, ...), *PyLong_FromLongLong(long long),
  *PyLong_FromUnsignedLongLong(unsigned long long), *PyBool_FromLong(long), *PyFloat_FromDouble(double),
  *PyComplex_FromDoubles(double, double), *PyObject_CallFunction(kg_object *, const char *, ...);
extern intptr_t PyTuple_Size(kg_object *), PyDict_Size(kg_object *);
extern int PyTuple_SetItem(kg_object *, intptr_t, kg_object *), PyObject_GetBuffer(kg_object *, kg_view *, int),
  PyObject_RichCompareBool(kg_object *, kg_object *, int);
extern long long PyLong_AsLongLongAndOverflow(kg_object *, int *);
extern unsigned long long PyLong_AsUnsignedLongLong(kg_object *);
extern kg_object *PyErr_Occurred(void);
extern double PyFloat_AsDouble(kg_object *), PyComplex_RealAsDouble(kg_object *), PyComplex_ImagAsDouble(kg_object *);
extern void PyBuffer_Release(kg_view *), Py_IncRef(kg_object *), Py_DecRef(kg_object *), PyErr_Clear(void),
  *PyEval_SaveThread(void), PyEval_RestoreThread(void *);

enum { KG_DECLINE, KG_NDARRAY, KG_INT, KG_FLOAT, KG_COMPLEX, KG_BOOL, KG_FINISH, KG_FAIL,
       KG_MAIN_THREAD, KG_FIXED };
#define KG_STATE(k) PyTuple_GetItem(kg_state, k)
#define KG_NAME(k) KG_STATE(KG_FIXED + 3 * (k))
#define KG_KIND(k) KG_STATE(KG_FIXED + 3 * (k) + 1)
#define KG_EXTRA(k) KG_STATE(KG_FIXED + 3 * (k) + 2)
#define KG_AT_LEAST_0(x) ((x) > 0 ? (x) : 0)

/* Fills in a view that needs no release, since the caller keeps the array alive. */
static bool kg_take_array(kg_object *kg_state, kg_object *object, kg_object *dtype, intptr_t itemsize,
                          int rank, const int *order, kg_view *view)
{
  const kg_ndarray *array = (kg_ndarray *)object;
  if (object->type != KG_STATE(KG_NDARRAY) || array->rank != rank) return false;
  /* An array that has been unpickled has a dtype object of its own. */
  if (array->dtype != dtype && PyObject_RichCompareBool(array->dtype, dtype, 2 /* Py_EQ */) != 1)
    return PyErr_Clear(), false;
  bool is_dense = true;
  intptr_t bytes = itemsize;
  for (int k = rank - 1; k >= 0; bytes *= array->shape[order[k--]])
    if (array->shape[order[k]] > 1 && array->strides[order[k]] != bytes) is_dense = false;
  view->start = array->start, view->bytes = bytes, view->shape = array->shape;
  /* NPY_ARRAY_WRITEABLE, without the warning that a result of `np.broadcast_arrays` gives. */
  view->readonly = (array->flags & 0x80000400) != 0x400;
  return !bytes || (is_dense && !((uintptr_t)array->start & (uintptr_t)(((itemsize & -itemsize) - 1) & 7)));
}

static inline bool kg_take_bytes(kg_object *object, void *value)
{
  kg_view view;
  if (PyObject_GetBuffer(object, &view, 0)) return PyErr_Clear(), false;
  __builtin_memcpy(value, view.start, (uintptr_t)view.bytes);
  PyBuffer_Release(&view);
  return true;
}

/* Whether argument k overlaps another of the given `arrays`, which are positions that end with -1. */
static bool kg_overlap(const kg_view *views, kg_object *const *given, const int *arrays, int k)
{
  for (const kg_view *a = &views[k]; a->bytes && *arrays >= 0; ++arrays) {
    const kg_view *b = &views[*arrays];
    if (a == b || !given[*arrays] || !b->bytes) continue;
    if (a->start < b->start + b->bytes && b->start < a->start + a->bytes) return true;
  }
  return false;
}

static inline kg_object *kg_allocate(kg_object *allocator, int rank, const int64_t *shape, kg_view *view)
{
  kg_object *extents = PyTuple_New(rank), *array = 0;
  for (int k = 0; extents && k < rank; ++k) PyTuple_SetItem(extents, k, PyLong_FromLongLong(shape[k]));
  if (extents) array = PyObject_CallFunctionObjArgs(allocator, extents, (void *)0);
  Py_DecRef(extents);
  if (array && PyObject_GetBuffer(array, view, 0x18)) Py_DecRef(array), array = 0;
  if (!array) PyErr_Clear();
  return array;
}
"""

# For each of NumPy's kinds, the place of its Python type in the entry's state, and the call that makes such an object.
_PYTHON_TYPES = {"b": "KG_BOOL", "i": "KG_INT", "u": "KG_INT", "f": "KG_FLOAT", "c": "KG_COMPLEX"}
_BOXES = {
    "b": "PyBool_FromLong({0})",
    "i": "PyLong_FromLongLong({0})",
    "u": "PyLong_FromUnsignedLongLong({0})",
    "f": "PyFloat_FromDouble({0})",
    "c": "PyComplex_FromDoubles(__real__ {0}, __imag__ {0})",
}


# The status of a call that did not run; see `Hot`.
HOT = -3
# In the operations of `work_of`. No schedule helps a call with less than the first. The second takes about 0.1 s.
_LEAST_COUNTED, _HOT_WORK = 2**13, 2**28


class Returned(NamedTuple):
    """The outputs that an entry returns. `numbers` are those of one element that become Python numbers."""

    names: tuple[str, ...]
    numbers: tuple[str, ...] = ()
    # Pairs of a parameter and its largest value. The entry declines a call with a larger one.
    limits: tuple[tuple[str, int], ...] = ()
    # Whether the entry adds up the work of its calls, and reports HOT when that is large.
    counts_work: bool = False


def entry_state(
    args: Sequence[ArrayArgument | Scalar],
    options: Mapping[str, object],
    make_result: Callable[..., object],
    fail: Callable[..., None],
) -> tuple[object, ...]:
    """Return the Python objects that the entry needs, in the order of the enum in `_SUPPORT`.

    Each argument adds its name, its dtype or scalar type, and its option (KG_EXTRA). An array's option is its
    allocator, and a scalar's says that a Python number will do. NotImplemented stands for no option.
    """
    state: list[object] = [NotImplemented, np.ndarray, int, float, complex, bool, make_result, fail]
    state.append(main_thread_address())
    for arg in args:
        assert arg.type is not None
        kind = canonical_dtype(arg.type.dtype) if isinstance(arg, ArrayArgument) else arg.type.dtype.type
        state += [sys.intern(arg.name), kind, options.get(arg.name, NotImplemented)]
    return tuple(state)


def _length_and_array(c_type: str, items: Sequence[object]) -> str:
    """Return two C arguments: a length and an array. The array ends in an extra 0, since C has no empty ones."""
    return f"{len(items)}, ({c_type}[]){{{', '.join(map(str, [*items, 0]))}}}"


class EntryWriter:
    """Writes the C source of a kernel's entry.

    `args` are the caller's arguments, with their types; the kernel takes the contract's extents after them.

    In the C code, `kg_given[k]` is the object for argument k, `kg_views[k]` its buffer, and `kg_made[k]` the same
    object if the entry made it. `kg_result` is NotImplemented until the kernel has run, so `goto kg_done` declines.
    """

    def __init__(
        self,
        printer: CPrinter,
        contract: Contract,
        args: Sequence[ArrayArgument | Scalar],
        narrowings: Iterable[Narrowing],
        returned: Returned | None = None,
        guard: GuardedCall | None = None,
    ) -> None:
        self.guard = guard
        self.returned = returned or Returned(contract.outputs)
        self.returns_tuple = returned is not None
        self.narrowings = narrowings
        self.printer = printer
        self.has_polls = "kg_signals" in printer.leading_parameters()
        self.contract = contract
        self.args = args
        self.position = {arg.name: k for k, arg in enumerate(args)}
        # The arrays that are Python objects, with their positions.
        self.arrays = [
            (k, arg)
            for k, arg in enumerate(args)
            if isinstance(arg, ArrayArgument) and arg.name not in self.returned.numbers
        ]
        self.parameters = [arg.name for arg in args if isinstance(arg, Scalar) and arg.type and arg.type.is_index]
        # The positions of the outputs, and by position the dtypes of those that are returned as Python numbers.
        self.outputs = [self.position[name] for name in contract.outputs]
        numbers = (self.position[name] for name in self.returned.numbers)
        self.numbers = {k: printer.program.arguments[k].dtype for k in numbers}

    def _index(self, expr: Expr) -> str:
        return f"({self.printer.index(expr)[0]})"

    def _c_name(self, name: str) -> str:
        return self.printer.names[name]

    def _declarations(self) -> Iterator[str]:
        count = len(self.args)
        for k, dtype in self.numbers.items():
            yield f"{self.printer.type(dtype)} kg_number{k} = 0;"
        yield "const bool kg_is_vetted = kg_count > 2;"
        yield "kg_object *kg_result = KG_STATE(KG_DECLINE);"
        yield f"kg_object *kg_given[{count + 1}] = {{0}}, *kg_made[{count + 1}] = {{0}};"
        yield f"kg_view kg_views[{count + 1}];"
        yield f"static const int kg_arrays[] = {{{''.join(f'{k}, ' for k, _ in self.arrays)}-1}};"
        yield f"bool kg_known[{len(self.parameters) + 1}];"
        for k, _ in self.arrays:
            yield f"kg_views[{k}].owner = 0;"
        for argument in self.printer.program.arguments:
            if not isinstance(argument, Buffer):
                yield f"{self.printer.parameter(argument)} = 0;"
        yield "Py_IncRef(kg_result);"

    def _read_arguments(self) -> Iterator[str]:
        """Yield the lines that find each argument by position or name, and take its value or its buffer."""
        count = len(self.args)
        yield "const intptr_t kg_positional = PyTuple_Size(kg_call[0]);"
        yield "intptr_t kg_unread = PyDict_Size(kg_call[1]);"
        yield f"for (int k = 0; k < {count}; ++k)"
        yield "  if (k < kg_positional) kg_given[k] = PyTuple_GetItem(kg_call[0], k);"
        yield "  else if (kg_unread && (kg_given[k] = PyDict_GetItem(kg_call[1], KG_NAME(k)))) --kg_unread;"
        yield f"if (kg_unread || kg_positional > {count}) goto kg_done;"
        for k, arg in enumerate(self.args):
            if isinstance(arg, Scalar):
                yield from self._read_scalar(k, arg)
            elif k not in self.numbers:
                order = _length_and_array("int", arg.axis_order(len(arg.shape or ())))
                assert arg.type is not None
                dtype = f"KG_KIND({k}), {arg.type.dtype.itemsize}"
                take = f"kg_take_array(kg_state, kg_given[{k}], {dtype}, {order}, &kg_views[{k}])"
                yield f"if (kg_given[{k}] ? !{take} : KG_EXTRA({k}) == kg_result) goto kg_done;"

    def _read_scalar(self, k: int, arg: Scalar) -> Iterator[str]:
        """Yield the lines that take a Python number, or a NumPy scalar of the exact type. Sizes may be left out."""
        assert arg.type is not None
        name, dtype, given = self._c_name(arg.name), arg.type.dtype, f"kg_given[{k}]"
        yield f"if (!{given}) {{}}" if arg.name in self.parameters else f"if (!{given}) goto kg_done;"

        yield f"else if ({given}->type == KG_STATE({_PYTHON_TYPES[dtype.kind]}) && KG_EXTRA({k}) != kg_result) {{"
        if arg.type.weak and dtype == np.uint64:
            yield f"  {name} = PyLong_AsUnsignedLongLong({given});"
            yield "  if (PyErr_Occurred()) { PyErr_Clear(); goto kg_done; }"
        elif dtype.kind in "biu":
            yield from self._read_python_integer(arg.name, dtype, given)
        elif dtype.kind == "f":
            yield f"  {name} = PyFloat_AsDouble({given});"
        else:
            yield f"  {name} = __builtin_complex(PyComplex_RealAsDouble({given}), PyComplex_ImagAsDouble({given}));"
        if dtype in (np.float32, np.complex64):
            # `binding` tells an overflow from an infinity that was passed.
            overflows = f"__builtin_isinf(__real__ {name}) || __builtin_isinf(__imag__ {name})"
            yield f"  if (!kg_is_vetted && ({overflows})) goto kg_done;"

        if arg.type.weak:
            yield "} else goto kg_done;"
        else:
            yield f"}} else if (!({given}->type == KG_KIND({k}) && kg_take_bytes({given}, &{name}))) goto kg_done;"

    def _read_python_integer(self, name: str, dtype: np.dtype, given: str) -> Iterator[str]:
        """Yield the lines that take an int or a bool, if it fits its dtype and every conversion that narrows it."""
        if name in self.parameters:
            low, high = 1 - LARGEST_SIZE, LARGEST_SIZE - 1
        elif dtype.kind == "b":
            low, high = 0, 1
        else:
            low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
        yield "  int kg_overflow;"
        yield f"  const long long kg_value = PyLong_AsLongLongAndOverflow({given}, &kg_overflow);"
        yield f"  if (kg_overflow || kg_value < {self._index(low)} || kg_value > {self._index(high)}) goto kg_done;"
        for narrowing in self.narrowings:
            if name in variables(narrowing.value):
                low, high = narrowing.safe_range
                outside = f"kg_value < {self._index(low)} || kg_value > {self._index(min(high, 2**63 - 1))}"
                yield f"  if (!kg_is_vetted && ({outside})) goto kg_done;"
        yield f"  {self._c_name(name)} = kg_value;"

    def _solve_parameters(self) -> Iterator[str]:
        """Yield the lines that find the parameters from the arrays' shapes, as `sizes.SizeSolver` does."""
        is_known = {name: f"kg_known[{k}]" for k, name in enumerate(self.parameters)}
        for name, flag in is_known.items():
            yield f"{flag} = kg_given[{self.position[name]}];"
        yield f"for (int kg_round = 0; kg_round < {len(is_known)}; ++kg_round) {{"
        for solver in self.contract.solvers:
            k, flag = self.position[solver.array], is_known[solver.parameter]
            needs = "".join(f" && {is_known[name]}" for name in sorted(variables(solver.value) - {EXTENT}))
            yield f"  if (!{flag} && kg_given[{k}]{needs}) {{"
            yield f"    const int64_t {self._c_name(EXTENT)} = kg_views[{k}].shape[{solver.axis}];"
            yield f"    {self._c_name(solver.parameter)} = {self._index(solver.value)}, {flag} = true;"
            yield "  }"
        yield "}"
        for name, flag in is_known.items():
            if name not in self.contract.idle_parameters:
                yield f"if (!{flag}) goto kg_done;"

    def _check_sizes(self) -> Iterator[str]:
        """Yield the lines that set the contract's extents, and test its condition and the limits."""
        contract = self.contract
        for extent in contract.extents:
            k, name = self.position[extent.array], self._c_name(extent.name)
            default = None if extent.default is None else f"KG_AT_LEAST_0{self._index(extent.default)}"
            yield f"if (kg_given[{k}]) {name} = kg_views[{k}].shape[{extent.axis}];"
            yield f"else {name} = {default};" if default else "else goto kg_done;"
            if extent.limit is not None:
                yield f"if ({name} < {default} || {name} > KG_AT_LEAST_0{self._index(extent.limit)}) goto kg_done;"
        yield f"if (!{self._index(contract.condition)}) goto kg_done;"
        for name, limit in self.returned.limits:
            yield f"if ({self._c_name(name)} > {limit}) goto kg_done;"

        if contract.has_sized_indices:
            # Only `binding` can check such indices, so the entry takes only the sizes that it has checked last.
            # The leading 1 says that there has been such a call.
            names = ["1", *map(self._c_name, (*self.parameters, *(extent.name for extent in contract.extents)))]
            yield f"{_STATIC} int64_t kg_vetted[{len(names)}];"
            for k, name in enumerate(names):
                yield f"if (kg_is_vetted) kg_vetted[{k}] = {name}; else if (kg_vetted[{k}] != {name}) goto kg_done;"

    def _check_or_allocate(self, k: int, array: ArrayArgument) -> Iterator[str]:
        """Yield the lines that check an array's shape. An output must be writable and unaliased, or is allocated."""
        shape = [f"KG_AT_LEAST_0{self._index(extent)}" for extent in contract_shape(array)]
        objections = [f"kg_views[{k}].shape[{axis}] != {extent}" for axis, extent in enumerate(shape)]
        if k in self.outputs:
            objections += [f"kg_views[{k}].readonly", f"kg_overlap(kg_views, kg_given, kg_arrays, {k})"]
        yield f"if (kg_given[{k}] && ({' || '.join(objections) or 0})) goto kg_done;"
        if k in self.outputs:
            allocate = f"kg_allocate(KG_EXTRA({k}), {_length_and_array('int64_t', shape)}, &kg_views[{k}])"
            yield f"if (!kg_given[{k}] && !(kg_given[{k}] = kg_made[{k}] = {allocate})) goto kg_done;"

    def _kernel_arguments(self) -> Iterator[str]:
        if self.guard:
            yield REPORT
        if self.has_polls:
            yield "&kg_signals"
        for k, argument in enumerate(self.printer.program.arguments):
            if k in self.numbers:
                yield f"&kg_number{k}"
            elif isinstance(argument, Buffer):
                yield f"(void *)kg_views[{k}].start"
            else:
                yield self._c_name(argument.name)

    def _count_work(self) -> Iterator[str]:
        """Yield the lines that report HOT. They do so until a vetted call has heard it, and then count anew."""
        yield f"{_STATIC} double kg_spent;"
        yield f"const double kg_work = {estimated_work(self.printer, self.printer.program)};"
        yield f"if (kg_work >= {_LEAST_COUNTED} && kg_spent > {_HOT_WORK}) {{"
        yield "  if (kg_is_vetted) kg_spent = 0;"
        yield "  Py_DecRef(kg_result);"
        yield f'  kg_result = PyObject_CallFunction(KG_STATE(KG_FAIL), "i", {HOT});'
        yield "  goto kg_done;"
        yield f"}} else if (kg_work >= {_LEAST_COUNTED}) kg_spent += kg_work;"

    def _run_kernel(self) -> Iterator[str]:
        """Yield the lines that run the kernel without the GIL, and set `kg_status`."""
        yield "void *kg_thread = PyEval_SaveThread();"
        if self.has_polls:
            yield "kg_watch kg_signals = {kg_thread, 0, 0};"
        arguments = ", ".join(self._kernel_arguments())
        if self.guard:
            yield from self.guard.lines(KERNEL, arguments, "kg_signals.is_stopped" if self.has_polls else "0")
        else:
            yield f"const int kg_status = {KERNEL}({arguments});"
        yield "PyEval_RestoreThread(kg_thread);"

    def _set_result(self) -> Iterator[str]:
        """Yield the lines that set `kg_result` to the outputs, or to null with an exception."""
        yield "Py_DecRef(kg_result);"
        if self.has_polls:
            # The signal handler has set the exception.
            yield "if (kg_signals.is_stopped) { kg_result = 0; goto kg_done; }"
        for k, dtype in self.numbers.items():
            boxed = _BOXES[dtype.kind].format(f"kg_number{k}")
            yield f"kg_given[{k}] = kg_made[{k}] = {boxed};"
        yield "if (kg_status) {"
        failure = self.guard.failure() if self.guard else '"i", kg_status'
        yield f"  kg_result = PyObject_CallFunction(KG_STATE(KG_FAIL), {failure});"
        returned = [self.position[name] for name in self.returned.names]
        if len(returned) == 1:
            yield f"}} else Py_IncRef(kg_result = kg_given[{returned[0]}]);"
        elif returned and self.returns_tuple:
            listed = "".join(f", kg_given[{k}]" for k in returned)
            yield f"}} else kg_result = PyTuple_Pack({len(returned)}{listed});"
        else:
            listed = "".join(f"kg_given[{k}], " for k in returned)
            yield f"}} else kg_result = PyObject_CallFunctionObjArgs(KG_STATE(KG_FINISH), {listed}(void *)0);"

    def _body(self) -> Iterator[str]:
        yield from self._declarations()
        yield from self._read_arguments()
        yield from self._solve_parameters()
        yield from self._check_sizes()
        for k, array in self.arrays:
            yield from self._check_or_allocate(k, array)
        if self.returned.counts_work:
            yield from self._count_work()
        yield from self._run_kernel()
        yield from self._set_result()

        yield "kg_done:"
        for k, _ in self.arrays:
            yield f"if (kg_views[{k}].owner) PyBuffer_Release(&kg_views[{k}]);"
        for k in self.outputs:
            yield f"Py_DecRef(kg_made[{k}]);"
        yield "return kg_result;"

    def text(self) -> str:
        """Return the C source of the entry, and of the function FACTORY that makes a Python object of it."""
        # The entry's own names all start with kg_, which no user's name does.
        lines = "\n".join(indented(self._body()))
        signal_support = set_up = ""
        if self.has_polls:
            signal_support = SIGNAL_SUPPORT
            set_up = "  kg_main_thread = PyLong_AsVoidPtr(PyTuple_GetItem(state, KG_MAIN_THREAD));\n"
        probe = self.guard.definitions() if self.guard else ""
        return f"""{probe}
#define KG_COUNT_WORDS {COUNT_WORDS}{_SUPPORT}{signal_support}
static kg_object *kg_entry(kg_object *kg_state, kg_object *const *kg_call, intptr_t kg_count)
{{
{lines}
}}

kg_object *{FACTORY}(kg_object *state)
{{
  static kg_method method = {{"entry", (void *)kg_entry, 0x80 /* METH_FASTCALL */, 0}};
{set_up}  return PyCFunction_NewEx(&method, state, 0);
}}
"""
