"""Random Fortran routines, compared with gfortran bit for bit.

    random_fortran.py FIRST STOP [emitted | plain | reference | c | opencl | cuda]

`emitted` and `plain` build the output of `kernelgen emit --fortran`, with and without a schedule. A target's name runs
the kernels of `parse_fortran` there. Values stay small, and floats are summed only where that is exact.
"""

import random
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
from fortran_programs import built, emitted, original_output, run

import kernelgen as kg

SIZES = ((0, 2), (1, 1), (7, 0), (37, 5))
ROUTINES = 4
HEAD = """module random_kernels
  implicit none
  integer, parameter :: dp = kind(1d0), steps(0:3) = [3, -1, 4, -2]
  real(dp), parameter :: weights(3) = [0.1_dp, 0.7d0, -0.3_dp] * 2
contains
  elemental real(dp) function damp(x, j)
    real(dp), intent(in) :: x
    integer, intent(in) :: j
    damp = x
    if (j < 0) return
    damp = x / (1 + mod(j, 3))
  end function
  pure subroutine swap(x, y)
    real(dp), intent(inout) :: x, y
    real(dp) :: kept
    kept = x; x = y; y = kept
  end subroutine
  pure subroutine smooth(count, x, by)
    integer, intent(in) :: count
    real(dp), intent(inout) :: x(0:count)
    real(dp), intent(in), optional :: by
    integer :: i
    do i = 1, count
      x(i) = (x(i - 1) + x(i)) / 2
      if (present(by)) x(i) = x(i) - by / 8
    end do
  end subroutine
"""
DECLARATIONS = """(n, m, a, b, c, k, l, s, q)
    integer, intent(in) :: n, m
    real(dp), intent(inout) :: a(-1:n+2), b(0:n+1, m), s
    real, intent(inout) :: c(0:)
    integer, intent(inout) :: k(n+2), q
    logical, intent(inout) :: l(0:n+1)
    real(dp) :: t, u, w(0:n+1), v(3)
    real :: r
    integer :: i1, i2, i3, i4, j, p, turns1, turns2, turns3, turns4
    logical :: f
    t = 0.5; u = -1; r = 0.1; j = 1; p = -3; f = n > 3; w = 1; v = weights; i1 = 0
"""
DRIVER = """program driver
  use random_kernels
  implicit none
  integer :: n, m
{calls}
contains
  subroutine try(routine)
    procedure(routine0) :: routine
    real(dp) :: a(n+4), b((n+2)*m), s
    real :: c(n+2)
    integer :: k(n+2), q, i
    logical :: l(n+2)
    a = [(mod(i*37, 23) / 4d0 - 2.5d0, i = 1, n+4)]
    b = [(mod(i*11, 19) / 8d0 - 1, i = 1, (n+2)*m)]
    c = [(mod(i*5, 13) / 2.0 - 3, i = 1, n+2)]
    k = [(mod(i*29, 17) - 8, i = 1, n+2)]
    l = [(mod(i*7, 5) < 2, i = 1, n+2)]
    s = 1.25d0; q = 5
    call routine(n, m, a, b, c, k, l, s, q)
    print '(*(es26.17e3))', a + 0, b + 0, dble(c) + 0, dble(k), merge(1d0, 0d0, l), s + 0, dble(q)
  end subroutine
end program
"""


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        # The variables of the loops around the present statement. Those of `rows` lie in 1..n, and the others in 1..m.
        self.rows, self.columns, self.names = [], [], []
        self.depth, self.labels, self.is_concurrent = 0, 0, False

    def pick(self, *choices):
        """Return one of some texts, or what one of some functions makes."""
        choice = self.random.choice([each for each in choices if each])
        return choice() if callable(choice) else choice

    def row(self):
        """An index in 0..n+1."""
        if not self.rows:
            return self.pick("0", "1", "n", "n + 1", "(n + 1)/2", "modulo(j, n + 1)")
        i = self.random.choice(self.rows)
        return self.pick(
            i, i, i, f"{i} - 1", f"{i} + 1", f"n + 1 - {i}", f"{i}/2", f"min({i} + 2, n)", f"mod({i}, n) + 1",
            f"modulo(k({i}), n)", f"merge({i} - 1, {i}, l({i}))", "modulo(j, n + 1)",
        )  # fmt: skip

    def element(self):
        column = self.columns and f"b({self.row()}, {self.random.choice(self.columns)})"
        return self.pick(f"a({self.row()})", f"w({self.row()})", column, column, f"v({self.random.randint(1, 3)})")

    def integer(self, depth=2):
        if depth == 0:
            counters = [*self.rows, *self.columns]
            return self.pick("n", "m", "j", "p", "q", "2", "7", "(-3)", f"k(1 + {self.row()})", *counters, *counters)
        x, y = self.integer(depth - 1), self.integer(self.random.randrange(depth))
        rounding = self.pick("int", "nint", "floor", "ceiling")
        return self.pick(
            x, f"({x} + {y})", f"({x} - {y})", f"mod({x}*{y}, 101)", f"({x}/3)", f"({x}/(-2))", f"({x}/(2*{y} + 1))",
            f"mod({x}, 4)", f"mod({x}, 2*{y} - 1)", f"modulo({x}, -3)", f"modulo({x}, 2*{y} + 1)", f"sign({x}, {y})",
            f"abs({x})", f"max({x}, {y}, -2)", f"dim({x}, {y})", f"mod({x}, 5)**2", f"iand({x}, {y})",
            f"ishft({x}, -28)", f"(2*mod({x}, 3) + 1)**mod({y}, 4)", f"steps(modulo({x}, 4))",
            lambda: f"{rounding}(max(-50d0, min(50d0, dble({self.real(depth - 1)}))))",
            lambda: f"merge({x}, {y}, {self.logical(depth - 1)})",
            lambda: self.pick(f"count({self.mask()})", "sum(k(2:n))", "maxval(k)", "maxloc(a, 1)", "ubound(b, 2)"),
        )  # fmt: skip

    def real(self, depth=2):
        if depth == 0:
            return self.pick(
                self.element, self.element, self.element, f"c({self.row()})", "s", "t", "u", "r", "0.1", "1.5d0", "3."
            )
        x, y = self.real(depth - 1), self.real(self.random.randrange(depth))
        return self.pick(
            x, f"({x} + {y})", f"({x} - {y}*{x})", f"{x}*{y}", f"({x}/(abs({y}) + 1))", f"(-{x})", f"({x})**2",
            f"sqrt(abs({x}))",
            f"sign(dble({x}), dble({y}) + 0.01d0)", f"mod(dble({x}), 0.7d0)", f"modulo(real({x}), -0.75)",
            f"anint({x})",
            f"min(dble({x}), dble({y}))", f"real({x})", f"aimag(cmplx({x}, {y}, dp)*(0, 2))",
            lambda: f"({x} + {self.integer(depth - 1)}/2)",
            lambda: f"({self.integer(depth - 1)}*0.1)",
            lambda: f"damp(dble({x}), {self.integer(depth - 1)})",
            lambda: f"merge(dble({x}), dble({y}), {self.logical(depth - 1)})",
            lambda: self.pick(f"sum(anint({self.section(1)}))", "maxval(a)", "minval(w, w > 0.25) / 1d300",
            "dot_product(v, weights)"),
        )  # fmt: skip

    def logical(self, depth=1):
        relation = self.pick("<", ">=", ".gt.", "/=", "==")
        simple = [
            lambda: f"({self.real(depth)} {relation} {self.real(0)})",
            lambda: f"({self.integer(depth)} {relation} {self.integer(0)})",
        ]
        if depth == 0:
            return self.pick(*simple, "f", f"l({self.row()})")
        joined = f"({self.logical(0)} {self.pick('.and.', '.or.', '.neqv.', '.and. .not.')} {self.logical(0)})"
        return self.pick(*simple, *simple, joined, lambda: f"{self.pick('any', 'all')}({self.mask()})")

    def slice(self):
        """A variable section of n reals."""
        column = self.columns and f"b(1:n, {self.random.choice(self.columns)})"
        return self.pick("a(1:n)", "a(:n-2)", "a(3:)", "a(n:1:-1)", "w(1:n)", "w(2:)", "c(:n-1)", column, column)

    def section(self, depth):
        """An expression for n reals."""
        if depth == 0:
            return self.pick(
                self.slice, self.slice, self.slice, "a(modulo(k(:n), n + 1))", "sum(anint(b(2:, :)), dim=2)"
            )
        x, y = self.section(depth - 1), self.section(0)
        return self.pick(
            x, f"({x} + {y})", f"({x}*{self.real(0)})", f"({x} - k(3:))", f"abs({x})", f"damp(dble({x}), k(:n))",
            f"cshift({x}, {self.integer(0)})", lambda: f"merge(dble({x}), 2d0, {self.mask()})",
        )  # fmt: skip

    def mask(self):
        return self.pick("l(1:n)", f"{self.slice()} > {self.real(0)}", "k(2:n+1) < 0")

    def array_assignment(self):
        return f"{self.slice()} = max(-9d0, min(9d0, dble({self.section(2)})))"

    def assignment(self):
        real = f"max(-9d0, min(9d0, dble({self.real()})))"
        return self.pick(
            *[f"{self.element()} = {real}"] * 4, f"c({self.row()}) = {real}",
            f"{self.pick('t', 'u', 'r', 's')} = {real}",
            f"k(1 + {self.row()}) = mod({self.integer()}, 50)",
            f"{self.pick('j', 'p', 'q')} = mod({self.integer()}, 50)",
            f"{self.pick('f', f'l({self.row()})')} = {self.logical()}", f"j = {self.row()}",
            f"q = q + mod({self.integer(1)}, 3)",
            f"s = max(s, {real})", f"call swap(t, {self.element()})", self.array_assignment, "v = v(3:1:-1) / 2",
            f"call smooth(n, {self.pick('a', 'a(1)', 'w(1:)', 'x=w')}{self.pick(' ', ', by=u')})",
        )  # fmt: skip

    def where(self, may_nest=True):
        lines = [f"where ({self.mask()})"]
        for header in ("", f"elsewhere ({self.mask()})", "elsewhere")[: self.random.randint(1, 3)]:
            lines += [header, *(self.array_assignment() for _ in range(self.random.randint(1, 2)))]
            lines += self.where(may_nest=False) if may_nest and self.random.random() < 0.15 else []
        return [*lines, "end where"]

    def branch(self):
        lines = [f"if {self.pick(lambda: f'({self.logical()})')} then", *self.block()]
        lines += [f"else if ({self.logical()}) then", *self.block()] if self.random.random() < 0.3 else []
        lines += ["else", *self.block()] if self.random.random() < 0.5 else []
        return [*lines, "end if"]

    def selection(self):
        cases = self.random.sample(
            ["case (:-2)", "case (0, 2)", "case (3:6, 1)", "case default"], self.random.randint(1, 3)
        )
        return [
            f"select case ({self.integer(1)})",
            *(line for case in cases for line in (case, *self.block())),
            "end select",
        ]

    def jump(self):
        if self.names and self.random.random() < 0.7:
            return [f"if ({self.logical(0)}) {self.pick('exit', 'cycle')} {self.pick(' ', *self.names)}"]
        if self.random.random() < 0.3:
            return [f"if ({self.logical(0)}) return"]
        self.labels += 1
        label = self.labels
        return [f"if ({self.logical(0)}) goto {label}", *self.block(), f"{label} continue"]

    def loop(self):
        self.labels += 1
        name, i, around = f"loop{self.labels}", f"i{len(self.names) + 1}", self.rows
        if self.random.random() < 0.15:
            turns = f"turns{len(self.names) + 1}"
            lines, around = (
                [f"{turns} = 0", f"{name}: do while ({turns} < 3 .and. {self.logical(0)})", f"{turns} = {turns} + 1"],
                [],
            )
        elif self.random.random() < 0.25:
            lines, around = [f"{name}: do {i} = {self.pick('1, m', 'm, 1, -1', '2, m')}"], self.columns
        else:
            triangle = self.rows and f"{self.rows[-1]}, n"
            bounds = self.pick(
                *["1, n"] * 5,
                "n, 1, -1",
                "2, n - 1, 3",
                "1, n/2",
                triangle,
                "max(1, j), min(n, k(1))",
                "1, n, 1 + abs(p)",
            )
            lines = [f"{name}: do {i} = {bounds}"]
        around.append(i)
        self.names.append(name)
        lines += [*self.block(), f"end do {name}"]
        around.pop()
        self.names.pop()
        return lines + ["p = i1"] * (not self.names and self.random.random() < 0.3)

    def concurrent(self):
        value = self.pick("a(i4) * 0.5", "damp(a(i4 - 1), i4)", "k(i4) + t")
        return [f"do concurrent (i4 = 1:n{self.pick(' ', ':2', ', l(i4)')})", f"w(i4) = {value}", "end do"]

    def block(self):
        self.depth += 1
        lines = []
        for _ in range(self.random.randint(1, 3) + (self.depth == 1)):
            constructs = [self.branch, self.selection, self.jump, self.where, self.concurrent] if self.depth < 4 else []
            loops = [self.loop] * (8 if self.depth == 1 else 2) if len(self.names) < 3 and self.depth < 4 else []
            choice = self.pick(*constructs, *loops, *[lambda: [self.assignment()]] * (3 if self.depth == 1 else 9))
            lines += choice
        self.depth -= 1
        return lines

    def routine(self, name):
        body = "".join(f"    {line}\n" for line in self.block() if line)
        return (
            f"  subroutine {name}{DECLARATIONS}{body}    a(0:n+1) = a(0:n+1) + w + (t + j) + sum(v)\n  end subroutine\n"
        )


def program(seed):
    """Return a module of routines, and a driver that prints their results at each size."""
    generator = Generator(seed)
    source = HEAD + "".join(generator.routine(f"routine{k}") for k in range(ROUTINES)) + "end module\n"
    calls = (f"  n = {n}; m = {m}; call try(routine{k})" for k in range(ROUTINES) for n, m in SIZES)
    return source, DRIVER.format(calls="\n".join(calls))


def _arguments(n, m):
    def count(length):
        return np.arange(1, length + 1)

    return {
        "a": count(n + 4) * 37 % 23 / 4 - 2.5,
        "b": (count((n + 2) * m) * 11 % 19 / 8 - 1).reshape((n + 2, m), order="F"),
        "c": (count(n + 2) * 5 % 13 / 2 - 3).astype(np.float32),
        "k": (count(n + 2) * 29 % 17 - 8).astype(np.int32),
        "l": (count(n + 2) * 7 % 5 < 2).astype(np.int32),
        "s": np.array(1.25),
        "q": np.array(5, np.int32),
    }


def _results_of_kernels(source, target):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "smooth is no kernel")
        kernels = kg.parse_fortran(source)
    for k in range(ROUTINES):
        compiled = kg.compile(kg.set_options(kernels[f"routine{k}"], fma=False), target)
        for n, m in SIZES:
            arrays = _arguments(n, m)
            compiled(n=n, m=m, **arrays)
            yield np.concatenate([np.ravel(each, order="F") for each in arrays.values()])


def check(seed, mode, folder):
    source, driver = program(seed)
    (folder / "random.f90").write_text(source)
    flags = ["-ffree-line-length-none", "-w"]
    expected = original_output(folder, "random.f90", driver, [*flags, "-fcheck=bounds"])
    if mode in ("emitted", "plain"):
        notes = emitted(folder, "random.f90", "--auto" if mode == "emitted" else "")
        refusals = [
            line
            for line in notes.splitlines()
            if "stays Fortran" in line and "routine" in line and "jumps out" not in line
        ]
        done = run(built(folder, "random.f90", driver, flags), "./a.out")
        actual = [np.array(line.split(), float) for line in done.stdout.splitlines()]
    else:
        refusals, done, actual = [], None, list(_results_of_kernels(source, mode))
    for number, (got, line) in enumerate(zip(actual, expected.splitlines(), strict=True)):
        where = f"routine{number // len(SIZES)} at {SIZES[number % len(SIZES)]}"
        np.testing.assert_array_equal(got, np.array(line.split(), float), where)
    return refusals + (done.stderr.splitlines() if done else [])


if __name__ == "__main__":
    failures = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(seed, *check(seed, (*sys.argv[3:], "emitted")[0], Path(folder)), sep="\n  ", flush=True)
            except (Exception, SystemExit):
                failures += 1
                print(seed, "fails:", traceback.format_exc(limit=-4)[-1800:], flush=True)
    sys.exit(failures > 0)
