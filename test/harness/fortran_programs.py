"""Building Fortran programs with gfortran, as they are and with their loops emitted as C."""

import contextlib
import io
import subprocess
from unittest import mock

from support import command, require_tool

# Without fused multiply-add, both builds round alike.
STRICT = ["-ffp-contract=off"]
WARNINGS = ["-Wall", "-Wextra", "-Werror"]


def run(folder, *words, **options):
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done


def original_output(folder, name, driver, flags=()):
    """Build the file `name` and a driver as they are, and return what the program prints."""
    require_tool("gfortran")
    (folder / "original").mkdir(exist_ok=True)
    (folder / "original" / "driver.f90").write_text(driver)
    run(folder / "original", "gfortran", *STRICT, *flags, f"../{name}", "driver.f90")
    return run(folder / "original", "./a.out").stdout


def emitted(folder, name, options="--auto", always_calls=True):
    """Emit a file into the folder `out`, and return the notes.

    Tests have small sizes, at which the Fortran would run in the place of the C. `always_calls` prevents that.
    """
    no_short_calls = mock.patch("kernelgen.tools.offline.fortran_source.calls.is_short", return_value=None)
    with (
        contextlib.redirect_stderr(io.StringIO()) as notes,
        no_short_calls if always_calls else contextlib.nullcontext(),
    ):
        command(f"emit {folder / name} --fortran -o {folder / 'out'} {options}")
    return notes.getvalue()


def built(folder, name, driver, flags=()):
    """Build the emitted files with a driver, and return the folder of the program."""
    require_tool("gfortran")
    out, stem = folder / "out", name.rpartition(".")[0]
    (out / "driver.f90").write_text(driver)
    run(out, "gcc", "-std=c11", "-O1", "-fopenmp", *WARNINGS, "-Wno-psabi", "-c", f"{stem}.c", "-o", "kernels.o")
    run(out, "gfortran", *STRICT, *flags, name, "driver.f90", "kernels.o", "-lgomp")
    return out


def assert_same_program(folder, source, driver, name="kernels.f90", options="--auto", flags=(), declines=""):
    """With its loops in C, a program prints what it printed before. Return the notes of `kernelgen emit`.

    No kernel may decline a call, except for the reason `declines`.
    """
    (folder / name).write_bytes(source if isinstance(source, bytes) else source.encode())
    expected = original_output(folder, name, driver, flags)
    notes = emitted(folder, name, options)
    done = run(built(folder, name, driver, flags), "./a.out")
    assert expected.strip()
    assert done.stdout == expected
    assert bool(done.stderr) == bool(declines) and all(declines in line for line in done.stderr.splitlines()), (
        done.stderr
    )
    return notes
