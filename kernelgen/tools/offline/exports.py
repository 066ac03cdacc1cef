"""Preparing a file's kernels for emission: their dtypes, fixed parameters, schedules and function names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from kernelgen.api.emission import in_style
from kernelgen.api.kernel import Kernel
from kernelgen.api.transforms import add_dtypes, fix_parameters
from kernelgen.autoschedule.entry import auto_schedule
from kernelgen.dispatch.declared import Signature
from kernelgen.dispatch.function import JitFunction
from kernelgen.dispatch.version import Version
from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.data import ArrayArgument
from kernelgen.tools.offline.examples import typical_example
from kernelgen.tools.offline.loading import Definition, LocatedError
from kernelgen.transform.declare import set_options

T = TypeVar("T")


@dataclass(frozen=True)
class ExportSettings:
    """The command line's settings. A key is a variable's name, for all kernels with it, or `kernel.name` for one."""

    target: str = "c"
    dtypes: Mapping[str, str] = field(default_factory=dict)
    # Each is a number of the type that its parameter has.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    is_automatic: bool = False
    # It overrides each kernel's option of that name.
    style: str | None = None
    # The options that are switched on for each kernel, such as "debug".
    switches: tuple[str, ...] = ()


@dataclass(frozen=True)
class Export:
    """A kernel that is to be emitted as one function.

    For a jitted function, `version` is what the kernel came from. If that assumes something of the sizes, `otherwise`
    is the export for all other sizes. With `joins_team`, all threads of a running OpenMP team make the call, and share
    its work.
    """

    definition: Definition
    kernel: Kernel
    sizes: Mapping[str, int]
    version: Version | None = None
    signature: Signature | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)
    otherwise: Export | None = None
    joins_team: bool = False
    # Whether calls with too little work for threads are to bypass OpenMP, which takes 0.2 µs even to start none.
    may_be_short: bool = False


class _Setting(Generic[T]):
    """The values of one option, such as `--dtype`, with a record of which of them some kernel has taken."""

    def __init__(self, values: Mapping[str, T]) -> None:
        self.values = values
        self.used_keys: set[str] = set()
        # The variables that a key could have named.
        self.known_names: set[str] = set()

    def _keys_for(self, definition: Definition) -> dict[str, str]:
        """Return the key that applies to each variable. One for this kernel alone overrides one for all."""
        keys = {}
        for key in sorted(self.values, key=lambda key: "." in key):
            owner, _, name = key.rpartition(".")
            if owner in ("", definition.name, definition.variable):
                keys[name] = key
        return keys

    def offered(self, definition: Definition) -> dict[str, T]:
        """Return the values that apply to a definition, by variable."""
        return {name: self.values[key] for name, key in self._keys_for(definition).items()}

    def take(self, definition: Definition, names: Collection[str]) -> dict[str, T]:
        """Return the values for these variables of a definition, and record that they were used."""
        keys = {name: key for name, key in self._keys_for(definition).items() if name in names}
        self.used_keys.update(keys.values())
        self.known_names.update(names)
        return {name: self.values[key] for name, key in keys.items()}


class _SettingsTracker:
    """Hands out the settings to kernels, so that one which applies to no kernel can be reported."""

    def __init__(self, settings: ExportSettings) -> None:
        self.settings = settings
        self.dtypes = _Setting(settings.dtypes)
        self.fixed = _Setting(settings.fixed)
        self.sizes = _Setting(settings.sizes)

    def unused_keys(self) -> list[str]:
        options = (self.dtypes, self.fixed, self.sizes)
        return [key for option in options for key in option.values if key not in option.used_keys]

    def known_names(self) -> set[str]:
        return self.dtypes.known_names | self.fixed.known_names | self.sizes.known_names


def _with_whole_sizes(values: Mapping[str, Any], sizes: Collection[str]) -> dict[str, Any]:
    """Make integers of the values for `sizes` that are written like floats, such as 1e6."""
    return {
        name: int(value) if name in sizes and isinstance(value, float) and value.is_integer() else value
        for name, value in values.items()
    }


def _kernel_export(definition: Definition, kernel: Kernel, tracker: _SettingsTracker) -> Export:
    kernel = replace(kernel, ir=kernel.ir.edited(lambda form: replace(form, name=definition.name)))
    settings = tracker.settings
    if dtypes := tracker.dtypes.take(definition, kernel.arg_dict):
        kernel = add_dtypes(kernel, dtypes)
    if fixed := tracker.fixed.take(definition, kernel.arg_dict):
        kernel = fix_parameters(kernel, **_with_whole_sizes(fixed, kernel.ir.parameters))
    sizes = tracker.sizes.take(definition, kernel.ir.parameters)
    return Export(definition, auto_schedule(kernel, settings.target, sizes) if settings.is_automatic else kernel, sizes)


def _suffix(signature: Signature, signatures: Sequence[Signature]) -> str:
    """Return the end of a function's name that tells one of its signatures from the others, such as `_float32`."""
    words = []
    for argument, *alternatives in zip(signature.arguments, *(other.arguments for other in signatures), strict=True):
        if any(other.dtype != argument.dtype for other in alternatives):
            words.append(argument.dtype.name)
        if any(other.rank != argument.rank for other in alternatives):
            words.append(f"{argument.rank or 0}d")
        if any((other.order == "F") != (argument.order == "F") for other in alternatives):
            words.append("f" if argument.order == "F" else "c")
    # No word need be repeated if the signatures differ even in their distinct dtypes.
    distinct_dtypes = {tuple(dict.fromkeys(argument.dtype for argument in other.arguments)) for other in signatures}
    if len(distinct_dtypes) == len(signatures):
        words = list(dict.fromkeys(words))
    return "".join(f"_{word}" for word in words)


def _array_orders(version: Version, signature: Signature) -> dict[str, str]:
    """Return the order of each array that the signature describes. Where it marks no axis, that is C order."""
    lowered = version.lowered
    declared = {name: signature.arguments[k] for name, k in lowered.passed.items() if k < len(signature.arguments)}
    if signature.result:
        returned = (part.output for exit_ in lowered.exits.values() for part in exit_.parts or ())
        declared = dict.fromkeys(filter(None, returned), signature.result) | declared
    return {name: "F" if each.order == "F" else "C" for name, each in declared.items() if each.rank}


def _kernel_of(version: Version, signature: Signature, name: str, fixed: Mapping[str, Any]) -> Kernel:
    """Return a version's kernel with the emitted name, the fixed parameters, and the signature's array orders."""
    kernel = fix_parameters(version.kernel, **fixed) if fixed else version.kernel
    orders = _array_orders(version, signature)
    args = tuple(
        replace(arg, order=orders[arg.name]) if isinstance(arg, ArrayArgument) and arg.name in orders else arg
        for arg in kernel.args
    )
    laid_out = kernel.ir.edited(lambda form: replace(form, args=args))
    return replace(kernel, ir=replace(laid_out, name=name))


def _function_exports(definition: Definition, function: JitFunction, tracker: _SettingsTracker) -> Iterator[Export]:
    """Yield an export for each signature of a jitted function."""
    if not function.declaration.signatures:
        raise KernelgenError('it needs a signature, as in @kg.jit("void(float64[:], int64)")')
    function = function.checking_finite() if "check_finite" in tracker.settings.switches else function
    offered = {**tracker.sizes.offered(definition), **tracker.fixed.offered(definition)}
    requested = {name: value for name, value in offered.items() if isinstance(value, int)}
    for signature in function.declaration.signatures:
        arguments, version, sizes = typical_example(function, signature, tracker.settings.target, requested)
        tracker.sizes.take(definition, sizes)
        scalars = version.kernel.arg_dict.keys() - version.kernel.ir.arrays.keys() - version.lowered.derived.keys()
        fixed = _with_whole_sizes(tracker.fixed.take(definition, scalars), version.kernel.ir.parameters)
        name = definition.name + _suffix(signature, function.declaration.signatures)
        usual = Export(
            definition, _kernel_of(version, signature, name, fixed), sizes, version, signature, version.fixed | fixed
        )
        if not usual.kernel.assumptions:
            yield usual
            continue
        general = function.detached_version(arguments, tracker.settings.target, is_general=True)
        kernel = _kernel_of(general, signature, f"kg_any_{name}", usual.fixed)
        yield replace(usual, otherwise=replace(usual, kernel=kernel, version=general))


def _styled(export: Export, settings: ExportSettings) -> Export:
    kernel = in_style(export.kernel, settings.target, settings.style)
    if settings.switches:
        kernel = replace(kernel, ir=set_options(kernel.ir, settings.switches))
    return replace(export, kernel=kernel, otherwise=export.otherwise and _styled(export.otherwise, settings))


def exports_of(
    definitions: Sequence[Definition],
    settings: ExportSettings,
    on_refusal: Callable[[KernelgenError], None] | None = None,
) -> list[Export]:
    """Apply the settings to the definitions. Raise if a setting applies to none of them.

    With `on_refusal`, a definition that is refused is left out, and its error goes to that function.
    """
    tracker = _SettingsTracker(settings)
    exports: list[Export] = []
    for definition in definitions:
        try:
            with definition.blamed():
                if isinstance(definition.value, Kernel):
                    exports.append(_kernel_export(definition, definition.value, tracker))
                else:
                    exports += _function_exports(definition, definition.value, tracker)
        except KernelgenError as error:
            if not on_refusal:
                raise
            on_refusal(error)
    if unused := tracker.unused_keys():
        path, key = definitions[0].path, unused[0]
        if key in settings.dtypes and all(export.version for export in exports):
            raise LocatedError(path, None, "a jitted function's dtypes come from its signature alone")
        raise LocatedError(path, None, f"an option is for no kernel: {unknown('variable', key, tracker.known_names())}")
    return [_styled(export, settings) for export in exports]
