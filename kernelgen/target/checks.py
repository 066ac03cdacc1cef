"""Prints run-time checks as calls of helpers. `codegen/checks.py` says what the checks do."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from kernelgen.codegen.checks import BLANK, FAILS, STATUS_BUFFER, WRAPPED_IN_BOUNDS
from kernelgen.codegen.nodes import INT64, STATUS, Op
from kernelgen.target.fragments import ATOM, Fragment, type_suffix
from kernelgen.target.statements import Printer

# On the CPU, the array in which check number k leaves the index that it refused, at position k.
REPORT = "kg_report"
# On a device that index stands in these words of the status buffer, the low half first.
DEVICE_REPORT_WORDS = (2, 3)


class CheckPrinter(ABC):
    """Prints the checks of one program. Its subclasses know where the status is kept."""

    def __init__(self, printer: Printer) -> None:
        self.printer = printer
        self.reports_index = printer.program.reports_index

    @abstractmethod
    def status_arguments(self) -> dict[str, str]:
        """Return what each helper takes last, as the parameter's declaration -> the argument."""

    @abstractmethod
    def record_fault(self, index: str | None) -> str:
        """Return the lines that record the fault number `check`, with the index that was refused."""

    def unlikely(self, test: str) -> str:
        """Mark a test as seldom true, if the target has a way to."""
        return test

    def fails_body(self) -> str:
        """Return the body of the helper that records a fault if `condition` holds, and returns the condition."""
        return f"if (condition) {{\n{self.record_fault(None)}\n}}\nreturn condition;"

    def operation(self, op: Op) -> Fragment:
        """Print a check of a scalar, or a BLANK."""
        if op.name == BLANK:
            return self._blank(op)
        return self._call(self._define_fails() if op.name == FAILS else self._define_index_check(op.name), op)

    def _call(self, helper: str, op: Op) -> Fragment:
        arguments = [*map(self.printer.text, op.args), *self.status_arguments().values()]
        return f"{helper}({', '.join(arguments)})", ATOM

    def _parameters(self, *leading: str) -> str:
        return ", ".join([*leading, *self.status_arguments()])

    def _define_fails(self) -> str:
        parameters = self._parameters("bool condition", "int check")
        return self.printer.define("kg_fails", "bool", parameters, self.fails_body())

    def _define_index_check(self, name: str) -> str:
        """Define the helper that returns an index if it is in bounds, and else records a fault and returns 0."""
        signed, unsigned = self.printer.type(INT64), self.printer.type(np.dtype(np.uint64))
        is_outside = self.unlikely(f"({unsigned})index >= ({unsigned})(extent > 0 ? extent : 0)")
        lines = [f"if ({is_outside}) {{"]
        if name == WRAPPED_IN_BOUNDS:
            lines.append("  if (index < 0 && index >= -extent) return index + extent;")
        lines += [f"  {self.record_fault('index')}", "  return 0;", "}", "return index;"]
        parameters = self._parameters(f"{signed} index", f"{signed} extent", "int check")
        return self.printer.define(f"kg_{name}", signed, parameters, "\n".join(lines))

    def _blank(self, op: Op) -> Fragment:
        """Print a call that evaluates an integer for its checks, and returns a zero struct or complex number."""
        printer = self.printer
        result = printer.type(op.dtype)
        suffix = result.removeprefix("kg_") if op.dtype.names else type_suffix(op.dtype)
        body = f"{result} z = {{0}};\n(void)x;\nreturn z;"
        return printer.call(printer.define(f"kg_blank_{suffix}", result, f"{printer.type(INT64)} x", body), op.args)


class DeviceCheckPrinter(CheckPrinter):
    """The status is in global memory, and the first lane that fails sets it."""

    def status_arguments(self) -> dict[str, str]:
        return {f"{self.printer.address_space(STATUS_BUFFER)}int *status": self.printer.names[STATUS]}

    def record_fault(self, index: str | None) -> str:
        set_status = f"{self.printer.compare_and_swap(STATUS_BUFFER.dtype)}(status, 0, check)"
        if index is None or not self.reports_index:
            return f"{set_status};"
        low, high = DEVICE_REPORT_WORDS
        return f"if ({set_status} == 0) status[{low}] = (int){index}, status[{high}] = (int)({index} >> 32);"


class CpuCheckPrinter(CheckPrinter):
    """The status is a variable. Threads have their own, which OpenMP reduces to the least.

    `may_branch` says that the C compiler cannot vectorise the loop around the check anyway.
    """

    def __init__(self, printer: Printer, may_branch: bool = False) -> None:
        super().__init__(printer)
        self.may_branch = may_branch

    def _define_fails(self) -> str:
        if not self.may_branch:
            return super()._define_fails()
        report = "(void)report;\n" * self.reports_index
        body = f"{report}if ({self.unlikely('condition')} && check < *status) *status = check;\nreturn condition;"
        return self.printer.define("kg_rarely_fails", "bool", self._parameters("bool condition", "int check"), body)

    def status_arguments(self) -> dict[str, str]:
        arguments = {"int64_t *status": f"&{self.printer.names[STATUS]}"}
        if self.reports_index:
            arguments["int64_t *report"] = REPORT
        return arguments

    def record_fault(self, index: str | None) -> str:
        report = f", report[check] = {index}" if self.reports_index else ""
        return f"if (check < *status) *status = check{report};"

    def unlikely(self, test: str) -> str:
        return f"__builtin_expect({test}, 0)"

    def fails_body(self) -> str:
        # Without a branch, the C compiler can still vectorise the loop.
        body = """const int64_t found = condition ? check : INT64_MAX;
*status = found < *status ? found : *status;
return condition;"""
        return f"(void)report;\n{body}" if self.reports_index else body

    def vector_operation(self, op: Op, any_lane: str) -> Fragment:
        """Print a check of all lanes. The last operand masks them, and `any_lane` is the helper that tests a mask."""
        printer = self.printer
        vector = printer.type(op.dtype, op.lanes)
        status = ", ".join(parameter.rpartition("*")[2] for parameter in self.status_arguments())
        if op.name == FAILS:
            parameters = self._parameters(f"{vector} condition", "int check", f"{vector} mask")
            any_fails = self.unlikely(f"{any_lane}(condition & mask)")
            body = f"if ({any_fails}) {self._define_fails()}(true, check, {status});\nreturn condition;"
        else:
            element, unsigned = printer.type(op.dtype), printer.type(op.args[1].dtype, op.lanes)
            parameters = self._parameters(f"{vector} index", f"{unsigned} extent", "int check", f"{vector} mask")
            any_is_outside = self.unlikely(f"{any_lane}(({vector})(({unsigned})index >= extent) & mask)")
            checked_lane = (
                f"{self._define_index_check(op.name)}(v[0][k], (int64_t)(({unsigned})v[1])[k], check, {status})"
            )
            by_lane = f"for (int k = 0; k < {op.lanes}; ++k)\n  v[0][k] = v[2][k] ? ({element}){checked_lane} : 0;"
            name = f"kg_{op.name}_by_lane_{type_suffix(op.dtype, op.lanes)}"
            # Passed by value, vectors that are wider than the CPU's would make gcc warn of its ABI.
            printer.define(name, "void", self._parameters(f"{vector} *v", "int check"), by_lane, "cold, noinline")
            body = f"""if (!{any_is_outside}) return index;
{vector} v[] = {{index, ({vector})extent, mask}};
{name}(v, check, {status});
return v[0];"""
        name = f"kg_{op.name}_{type_suffix(op.dtype, op.lanes)}"
        return self._call(printer.define(name, vector, parameters, body), op)
