"""Fresh names that keep the user's own wherever they can."""

from __future__ import annotations

from pytools import UniqueNameGenerator


class NameKeeper(UniqueNameGenerator):
    """Gives a name that is still free as it is.

    Its base class takes `x_1` for a numbered `x`, and then calls the real `x` by the name `x_2`.
    """

    def __call__(self, based_on: str = "id") -> str:
        if self.is_name_conflicting(based_on):
            return super().__call__(based_on)
        self.add_name(based_on)
        return based_on
