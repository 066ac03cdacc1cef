"""The transforms and declarations that take kernel text, and so need the parser."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kernelgen.errors import KernelgenError, unknown
from kernelgen.frontend.dsl.domains import parse_assumption
from kernelgen.frontend.dsl.expressions import parse_list
from kernelgen.frontend.dsl.resolve import Resolver
from kernelgen.ir.kernel import Assumption, Kernel
from kernelgen.signatures import name_list
from kernelgen.transform.recording import declaration, transform
from kernelgen.transform.rules import extract_rule


@declaration
def assume(kernel: Kernel, assumptions: Any) -> Kernel:
    """Rely on a condition on the parameters, such as "n mod 16 = 0". Each call checks it."""
    assumption = Assumption(" ".join(str(assumptions).split()), parse_assumption(assumptions))
    for name in sorted(assumption.region.names - kernel.parameters):
        raise KernelgenError(f"in '{assumption.text}': {unknown('parameter', name, kernel.parameters)}")
    if (assumption.region & kernel.assumed).is_empty:
        raise KernelgenError(f"with '{assumption.text}', the assumptions hold for no value of the parameters")
    return kernel.edited(lambda kernel: replace(kernel, assumptions=(*kernel.assumptions, assumption)))


@transform
def extract_subst(
    kernel: Kernel, subst_name: str, template: str, parameters: Any = (), within: str | None = None
) -> Kernel:
    """Make a rule of the expressions that match a template, in which `parameters` match anything.

                                   f(x) := exp(a[x])
    b[i] = exp(a[i+1]) + 1     ->  b[i] = f(i+1) + 1       extract_subst(knl, "f", "exp(a[x])", "x")
    """
    found = parse_list(str(template), "template")
    if len(found) != 1:
        raise KernelgenError(f"the template must be one expression, not {template!r}")
    return extract_rule(kernel, subst_name, Resolver({}, {}).resolve(found[0], None), name_list(parameters), within)
