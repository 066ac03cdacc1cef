"""The steps that made a kernel, as data that can be printed and replayed."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelgen.api.kernel import Kernel


def _literal(value: object) -> str:
    """Return an argument as it would be typed in a call."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_literal(key)}: {_literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return f'"{value.__name__}"' if isinstance(value, type) else repr(value)


@dataclass(frozen=True)
class Step:
    """One call of a public transform. Calling the step replays it on a kernel."""

    function: Callable[..., Kernel]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]

    @property
    def name(self) -> str:
        return self.function.__name__

    def __call__(self, kernel: Kernel) -> Kernel:
        return self.function(kernel, *self.args, **self.kwargs)

    def __str__(self) -> str:
        keywords = (f"{name}={_literal(value)}" for name, value in self.kwargs.items())
        return f"{self.name}({', '.join((*map(_literal, self.args), *keywords))})"

    __repr__ = __str__


@dataclass(frozen=True)
class Decision:
    """What the automatic scheduler did with some loops, or why it could not. `rule` names the kind of decision."""

    rule: str
    loops: tuple[str, ...]
    text: str

    def __str__(self) -> str:
        return self.text
