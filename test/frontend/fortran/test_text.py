"""Fortran as people save it."""

import contextlib
import random
import warnings

import pytest
import random_fortran
from support import error_of, require_tool

import kernelgen as kg
from kernelgen.frontend.fortran.effects import Effects
from kernelgen.frontend.fortran.files import Files
from kernelgen.frontend.fortran.regions import Partition
from kernelgen.frontend.fortran.source import Reading

CLEAN = """subroutine scale(n, x, factor)
  integer n, i
  double precision x(n), factor
  do i = 1, n
    x(i) = factor*x(i) + 1.5d0
  end do
end
"""
FIXED = """C     A comment; it has a 'quote.
      SUBROUTINE SCALE(N, X,
     &                 FACTOR)
      DOUBLE PRECISION X(N), FACTOR
* Another.
      DO 10 I = 1, N
     0   X(I) = FAC
C        In the midst.
     1TOR*X(I)   ! At the end.
     $   + 1.5D0
   10 CONTINUE
      END
"""
CONTINUED = """SubRoutine Scale(N, X, & ! The arguments.

  ! Between.
  & Fac&
  &tor); Integer N, I
  Real*8 X(N), Factor
  Do I = 1, N; X(I) = Factor * &
     X(I) + 1.5D0; EndDo
End SubRoutine Scale"""
VARIANTS = {
    "tabs": ("a.f90", CLEAN.replace("  ", "\t").replace(" = ", "\t=\t")),
    "crlf": ("a.f90", CONTINUED.replace("\n", "\r\n")),
    "bom": ("a.f90", b"\xef\xbb\xbf" + CLEAN.encode()),
    "latin-1": ("a.f90", ("! Größe in µm\n" + CLEAN.replace("i = 1, n", "i = 1, n ! für alle")).encode("latin-1")),
    "continued": ("a.f90", CONTINUED),
    "fixed": ("a.f", FIXED),
    "fixed without a name": ("Fortran", FIXED.replace("\n", "\r\n")),
    "tab format": ("a.for", FIXED.replace("     &", "\t1").replace("   10 ", "10\t").replace("      DO", "\tDO")),
    "cards": ("a.f", "".join(f"{line:72}SCAL{10 * k:04}\n" for k, line in enumerate(FIXED.splitlines()))),
    "two operators": ("a.f90", CLEAN.replace("+ 1.5d0", "- -1.5d0")),
    "macros": ("a.F90", "#define HALF(x) (x/2)\n#if 0\nno Fortran\n#endif\n" + CLEAN.replace("1.5d0", "HALF(3d0)")),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_reads_like_clean_text(variant):
    require_tool("gfortran")
    name, text = VARIANTS[variant]
    assert kg.compile(kg.parse_fortran(text, name))(x=[1.0, 2], factor=2).tolist() == [3.5, 5.5]


def test_included_files_and_modules_are_found(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "kinds.f90").write_text("module kinds\ninteger, parameter :: dp = 8\nend module")
    (tmp_path / "common.inc").write_text("real(dp), parameter :: offset = 3/2d0\n")
    text = CLEAN.replace("  integer", "use kinds\ninclude 'common.inc'\ninteger").replace("1.5d0", "offset")
    kernel = kg.parse_fortran(text, tmp_path / "a.f90", include_dirs=[tmp_path / "more"])
    assert kg.compile(kernel)(x=[1.0], factor=2) == [3.5]
    assert "dp may come from kinds" in error_of(kg.parse_fortran, text, tmp_path / "a.f90")


def test_code_past_column_72_needs_a_line_length():
    text = FIXED.replace("   + 1.5D0", " + 1.5D0" + " " * 70 + "+ 1")
    assert "past column 72" in error_of(kg.parse_fortran, text, "a.f")
    for length, expected in (72, 3.5), (132, 4.5):
        assert kg.compile(kg.parse_fortran(text, "a.f", fixed_line_length=length))(x=[1.0], factor=2) == [expected]


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        (CLEAN.replace("factor*x", "factor*)x"), ["not valid Fortran", "line 5", "factor*)x"]),
        (CLEAN.removesuffix("end\n"), ["an `end` is missing"]),
        (CLEAN.replace("+", "\N{MINUS SIGN}"), ["the character '\\u2212'", "line 5"]),
        (CLEAN.encode("utf-16"), ["UTF-16"]),
        ("#error no precision\n" + CLEAN, ["no precision"]),
        (CLEAN.replace("1.5d0", "(" * 500 + "1" + ")" * 500), ["at most 40 deep"]),
        ("! Nothing.\n", ["no subroutine or function"]),
    ],
)
def test_bad_text_gets_a_clear_error(text, phrases):
    message = error_of(kg.parse_fortran, text)
    assert all(phrase in message for phrase in phrases), message


def mutated(text, generator):
    tokens = ["(", ")", ",", ":", "=", "*", "&", "'", "\n", " ", "end", "0", "-", ".", "%", "n", "!$omp ", "::", "do "]
    lines = text.split("\n")
    at, line = generator.randrange(len(text)), generator.randrange(len(lines))
    return generator.choice(
        [
            text[:at] + generator.choice(tokens) + text[at + generator.randrange(3) :],
            text[:at] + text[at + generator.randrange(1, 12) :],
            "\n".join([*lines[:line], generator.choice(lines), *lines[line + generator.randrange(2) :]]),
            text.replace(
                generator.choice(["(n", "1:n", " a(", "i1", "real(dp)"]),
                generator.choice(["(k", ":", " l(", "t", "logical"]),
                2,
            ),
        ]
    )


def survives(seed):
    generator = random.Random(seed)
    routine = random_fortran.Generator(seed // 20).routine("routine")
    name, text = generator.choice(
        [("a.f90", f"{random_fortran.HEAD}{routine}end module"), ("a.f", FIXED), ("a.f90", CONTINUED)]
    )
    text = mutated(text, generator)
    with contextlib.suppress(kg.KernelgenError), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\w+ is no kernel")
        for each in Files(text, name, Reading()).main.routines():
            Partition(each, Effects()).outcome()
        return bool(kg.parse_fortran(text, name))
    return False


def test_mutated_text_gives_no_raw_exception():
    assert 0 < sum(map(survives, range(40))) < 40
