"""Random host programs against CPython: containers, arrays that are rebound and shared, unions, calls and errors.

    python test/harness/random_programs.py FIRST STOP

It runs under the address and undefined-behaviour sanitizers, and fails if a call leaves a reference to one of its
arguments behind. One program in 25 is optimised, since that takes the C compiler most of the time.
"""

import gc
import os
import random
import re
import sys
from unittest import mock

import numpy as np
import random_faults
import random_functions
from random_functions import jitted
from support import _assert_alike, _outcome

from kernelgen.runtime.host_programs import loading

HELPERS = """
from collections import namedtuple
import numpy as np

Point = namedtuple("Point", "weight place")
RECORD = np.dtype([("count", np.int64), ("mass", np.float64)])

def walk(v, depth):
    if depth <= 0 or len(v) < 2:
        return v
    return walk(v[1:], depth - 1) if depth % 2 else walk(v[::-1] + 1, depth - 1)

def push(items, *values):
    for value in values:
        items.append(value)
    return items

def pick(k, first, second=None):
    return first if k % 2 else second
"""
# By kind: its variables, and the forms of an expression. A field names the kind that it is filled with.
KINDS = {
    "i": (["i", "j"], ["2", "-1", "len({v})", "len({l})", "({i} + {i})", "({i} * 3 % 7)", "({i} // 2)",
                       "min({i}, {i})", "int({x} % 5)", "len(d)", "({i} in d)", "int(np.argmax({v}))", "len({s})",
                       "{m}.shape[1]", "{k}[{i} % 2]", "int(np.searchsorted(np.sort({v}), {x}))",
                       "int(rng.integers(0, 5))", "int(table[{i} % 3]['count'])", "sum(e % 3 for e in {s})"]),
    "x": (["x", "y"], ["0.5", "{i}", "{v}[{i} % 3]", "{l}[{i} % 2]", "({x} + {x})", "({x} / 4)", "{v}.sum()",
                       "sum({l})", "d.get({i}, 1.5)", "grid.get(({i}, {i}), 0.5)", "point.weight", "{m}[{i} % 2, -1]",
                       "max({x}, {x})", "({x} if {c} else {x})", "(o if o is not None else 0)", "{m}.flat[{i} + 0]",
                       "pair[1]", "{l}.pop()", "max({l}, default=0)", "np.trace({m})", "np.median({v})",
                       "table['mass'][{i} % 3]", "rng.random()"]),
    "v": (["a", "b", "u"], ["{v}[1:]", "{v}[::-1]", "{v}[{i}:]", "({v} * {x} + 1)", "(a[:2] - {v}[:2])", "{v}.copy()",
                            "np.sort({v})", "walk({v}, {i} % 4)", "rows[{i} % len(rows)]", "({v} if {c} else {v})",
                            "np.concatenate(({v}[:3], {v}[:2]))", "a[a > {x}]", "pair[0]", "np.full(3, 1.0 * {x})",
                            "np.roll({v}, 1)", "{v}.reshape(-1, 1)[:, 0]", "{v}[part]", "{v}[{k} % 2]", "point.place",
                            "{m}[{i} % 2]", "{m}[:, -1]", "{m}.sum(axis=0)", "{m}.ravel()", "np.cumsum({v})",
                            "np.diff({v})", "np.where(b > {x}, b, 0.5)", "np.unique({v})", "table['mass']",
                            "np.append({v}, 1.0 * {x})", "({m}[:2, :2] @ {v}[:2])"]),
    "m": (["m", "w"], ["{m}.T", "{m}[::-1]", "{m}[:, 1:]", "({m} + {x})", "np.outer({v}[:2], {v}[:3])", "{m}[{k} % 2]",
                       "np.vstack((a, a * 2))", "np.diag({v}[:3])", "{v}[:4].reshape(2, 2)", "({m} if {c} else {m})",
                       "({m}[:2, :2] - {v}[:2])", "{m}[part]", "np.triu({m})"]),
    "k": (["k"], ["np.argsort({v}, kind='stable')", "np.arange({i} % 4)", "np.flatnonzero({v} > 0)", "{k}[::-1]",
                  "np.array([{i} + 0, 1])", "({k} + {i})"]),
    "l": (["p", "q"], ["[{x}, {x}]", "{l}[1:]", "({l}[:2] + {l}[:2])", "[e * 2 for e in {v}[:4] if e > 0]",
                       "sorted({l})", "push({l}, {x})", "list({v}[:3])", "({l} if {c} else {l})", "{l}[part]",
                       "list(d.values())"]),
    "s": (["s"], ["set(range({i} % 5))", "({s} | {s})", "set(d)", "({s} - set([{i}]))", "set(e // 2 for e in {s})"]),
    "c": ([], ["({x} > {x})", "({i} % 2 == 0)", "(o is None)", "bool({l})", "({c} and {c})", "(not {c})",
               "({i} in {s})", "(({i}, 1) in grid)", "({x} in {l})", "({v} > {x}).any()"]),
}  # fmt: skip
STATEMENTS = [
    "i = {i}", "j = {i}", "x = {x}", "y += {x}", "a = {v}", "u = {v}", "a, b = b, {v}", "p = {l}", "q = {l}",
    "{v}[{i} % 2] = {x}", "u[:2] = {v}[:2] * 2", "b += {x}", "a[1:] += a[:-1]", "p.append({x})", "q[0] = {x}",
    "d[{i}] = {x}", "rows.append({v})", "rows[0] = {v}", "o = pick({i}, {x})", "pair = ({v}, {x})", "u = rows.pop()",
    "m = {m}", "m, w = w, {m}", "{m}[{i} % 2, 0] = {x}", "w[:, 0] = {x}", "m[0] += m[-1]", "k = {k}", "s = {s}",
    "a[a < {x}] = {x}", "b[{k} % 2] = {x}", "s.add({i})", "s.discard({i})", "grid[{i}, {i}] = {x}",
    "part = slice({i}, None, 1 + {i} % 2)", "point = Point({x}, {v})", "x, u = point", "p.insert({i}, {x})",
    "table[{i} % 3]['count'] += {i}", "table['mass'][1:] = {x}", "q.extend({l}[:2])", "p.sort()", "del q[{i}]",
]  # fmt: skip
BLOCKS = [
    "if {c}:", "for i in range({i} % 4):", "for x in {v}[:3]:", "for y in {l}[:3]:", "for u in rows[:2]:",
    "for j, (x, u) in enumerate(zip({l}[:2], rows)):", "for u in {m}[:2]:", "for j in sorted({s})[:2]:",
    "for j, y in list(d.items())[:2]:",
]  # fmt: skip
# A program starts by making those of these variables that it uses.
LOCALS = {
    "u": "b.copy()", "p": "[1.5, 2, 3]", "rows": "[a, b[1:]]", "pair": "(a, 1)", "d": "dict()", "j": "1", "x": "0",
    "y": "0.25", "o": "None", "m": "np.arange(6.0).reshape(2, 3)", "w": "np.ones((3, 2))", "k": "np.array([1, 0, 1])",
    "s": "set([1, 4])", "grid": "dict()", "part": "slice(1, 3)", "point": "Point(0.5, b)",
    "table": "np.zeros(3, RECORD)",
}  # fmt: skip
EXITS = ["break", "continue", "return {v}, {l}", "raise ValueError({x})"]


def filled(rng, form, depth):
    while (start := form.find("{")) >= 0:
        variables, forms = KINDS[form[start + 1]]
        is_leaf = variables and (depth <= 0 or rng.random() < 0.45)
        part = (
            rng.choice(variables) if is_leaf else filled(rng, rng.choice(forms if depth > 0 else forms[:3]), depth - 1)
        )
        form = form[:start] + part + form[start + 3 :]
    return form


def statements(rng, depth, is_in_loop):
    for _ in range(rng.randint(1, 3) if depth else rng.choice([2, 3, 3, 4, 4, 9])):
        if depth < 2 and rng.random() < 0.3:
            opening = rng.choice(BLOCKS)
            yield filled(rng, opening, 2)
            yield from (f"    {line}" for line in statements(rng, depth + 1, is_in_loop or opening.startswith("for")))
        elif depth and rng.random() < 0.1:
            yield filled(rng, f"if {{c}}: {rng.choice(EXITS[0 if is_in_loop else 2 :])}", 1)
        else:
            yield filled(rng, rng.choice(STATEMENTS), 2)


def source(seed):
    body = list(statements(random.Random(seed), 0, False))
    used = [name for name in LOCALS if re.search(rf"\b{name}\b", "\n".join(body))]
    lines = [*(f"{name} = {LOCALS[name]}" for name in used), *body, f"return {', '.join(['i', 'a', 'b', 'q', *used])}"]
    return HELPERS + "\ndef f(a, b, q, i, rng):\n" + "".join(f"    {line}\n" for line in lines)


def arguments(seed, length):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(-8, 9, (2, length)) / 4
    return a.copy(), b.copy(), [0.5, 1, 2.0][:length], length % 5, rng


def check(seed):
    text, verdict = source(seed), "raised alike"
    # What lives now is left out of the collections below.
    gc.freeze()
    loading.support()
    flags = (*loading._FLAGS, "-O0") if seed % 25 else loading._FLAGS
    with jitted(text, seed, target="host") as (f, compiled), mock.patch.object(loading, "_FLAGS", flags):
        for length in (7, 4, 1, 0):
            ours, theirs = arguments(seed, length), arguments(seed, length)
            expected, counts = _outcome(f, theirs), [sys.getrefcount(arg) for arg in ours[:3]]
            try:
                _assert_alike(_outcome(compiled, ours), expected)
                _assert_alike(ours, theirs)
                gc.collect()
                assert counts == [sys.getrefcount(arg) for arg in ours[:3]] or isinstance(expected, Exception)
            except AssertionError as error:
                raise AssertionError(f"at length {length}: {' '.join(str(error).split())}\n{text}") from error
            verdict = verdict if isinstance(expected, Exception) else "agreed"
    return verdict


if __name__ == "__main__":
    if "-fsanitize" not in os.environ.get("CC", ""):
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | random_faults.sanitizing_environment())
    random_functions.search(*sys.argv[1:], check=check)
