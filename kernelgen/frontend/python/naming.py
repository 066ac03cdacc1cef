"""What messages call the values of a graph: the user's variables, and else the expressions as the user wrote them."""

from __future__ import annotations

from kernelgen.frontend.python.graph import Graph, OpKind, spelling
from kernelgen.frontend.python.signatures import Conversion

# For a value that has no name and no expression of its own, such as one inside a library function.
UNNAMED = "an intermediate value"


class ValueNames:
    """The names of one graph's values. The graph's uses must be known."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._definitions = graph, graph.definitions()

    def _own_variable(self, name: str) -> str:
        return "" if name.partition(".")[0] in self._graph.stand_in_variables else spelling(name)

    def variable(self, name: str) -> str:
        """Return the user's variable that a value is, or that its own line assigns it to. Return "" if none is."""
        if variable := self._own_variable(name):
            return variable
        place = self._definitions[name].place
        for _, user in self._graph.uses.get(name, ()):
            # A copy in another line is the parameter of an inlined function.
            is_on_its_line = (user.place.source, user.place.line) == (place.source, place.line)
            if user.kind is OpKind.COPY and is_on_its_line and (variable := self._own_variable(user.result or "")):
                return variable
        return ""

    def describe(self, name: str, is_indexed: bool = False) -> str:
        """Return a value's variable, or else its expression, or "". One that `is_indexed` is fit to take an index."""
        if variable := self.variable(name):
            return variable
        op = self._definitions[name]
        if op.kind is OpKind.COPY or isinstance(op.detail, Conversion):
            # One of several values that paths choose among must not give its name to their common variable.
            return "" if name in self._graph.webs else self.describe(op.args[0], is_indexed)
        if op.kind not in (OpKind.CALL, OpKind.CONSTANT, OpKind.TUPLE) or not op.excerpt:
            return ""
        return f"({op.excerpt})" if is_indexed and op.excerpt.is_operation else str(op.excerpt)
