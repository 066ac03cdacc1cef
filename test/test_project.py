"""The manual's examples, and the package as users install it."""

import doctest
import inspect
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import require_tool

import kernelgen as kg
from kernelgen.compat.missing import MISSING

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "doc").glob("*.md"))]


# test/real_loopy runs the page that needs loopy.
WITH_EXAMPLES = [page for page in PAGES if ">>>" in page.read_text() and page.name != "loopy-libraries.md"]
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
# A fenced block: the file's name if the text in front says to save it, its language, and its text.
BLOCK = re.compile(r"(?:[Ss]ave this as `(\S+)`:\n\n)?^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_manuals_examples(page):
    # A closing fence would count as expected output.
    examples = doctest.DocTestParser().get_doctest(page.read_text().replace("```", ""), {}, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=LOOSELY).run(examples).failed == 0


@pytest.mark.parametrize("page", ["emission.md", "fortran.md"])
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the commands name CPUs of x86-64")
@pytest.mark.slow
def test_the_manuals_commands(page, tmp_path):
    """Save a page's files and run its `sh` blocks. A `text` block is a part of what the last of those printed."""
    for tool in ("cc", "gfortran", "cmake"):
        require_tool(tool)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = ""
    for name, language, text in BLOCK.findall((ROOT / "doc" / page).read_text()):
        if name:
            (tmp_path / name).write_text(text)
        elif language == "sh":
            done = subprocess.run(["sh", "-ec", text], cwd=tmp_path, env=environment, capture_output=True, text=True)
            printed = done.stderr + done.stdout
            assert done.returncode == 0, text + printed
        elif language == "text":
            assert doctest.OutputChecker().check_output(f"...{text.strip()}...", printed, LOOSELY), printed
        else:
            assert language == "pycon", f"nothing runs this block:\n{text}"


def test_the_manual_covers_the_public_names():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in kg.__all__ if name not in manual] == []


def test_the_manual_lists_the_missing_names():
    page = (ROOT / "doc" / "loopy.md").read_text()
    assert [name for name in MISSING if f"`{name}`" not in page] == []


REFERENCE_PARTS = {
    "Loops": "loops maps cutting tagging",
    "Fusing and distributing": "renaming batched_fusion kernel_fusion overlap",
    "Copies and rules": "prefetch precomputation double_buffering buffering rules assignments",
    "Reductions": "reductions regrouping in_place",
    "Temporaries and layouts": "temporaries layout",
    "Instructions": "instructions editing simplification",
    "Arguments and declarations": "arguments declare",
    "Programs": "programs",
}


def reference_entry(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    lines = [f"### {function.__name__}", f"`{function.__name__}{inspect.Signature(parameters)}`"]
    for paragraph in inspect.getdoc(function).split("\n\n"):
        lines.append(f"```text\n{paragraph}\n```" if "   " in paragraph else paragraph)
    return lines


def test_the_transform_reference_is_made_of_the_docstrings(golden):
    functions = [getattr(kg, name) for name in kg.__all__ if getattr(getattr(kg, name), "__name__", "") == name]
    homes = {f: inspect.unwrap(f).__module__.rpartition(".")[2] for f in functions if inspect.isfunction(f)}
    del homes[kg.register_reduction_parser]
    parts = ["# Transform reference", "Each entry shows loops before and after. `help(kg.NAME)` gives the same text."]
    for title, modules in REFERENCE_PARTS.items():
        parts.append(f"## {title}")
        parts += (
            line for module in modules.split() for f in homes if homes[f] == module for line in reference_entry(f)
        )
    golden("../../doc/transform-reference.md", "\n\n".join(parts) + "\n")


@pytest.mark.parametrize("way", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_runs_the_product(tmp_path, way):
    def call(*command, cwd=tmp_path):
        return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout

    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "kernelgen", project / "kernelgen", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "README.md"):
        shutil.copy(ROOT / name, project)
    pip = (sys.executable, "-m", "pip", "-q")
    if way == "wheel":
        call(*pip, "wheel", "--no-deps", "./project")
        (source,) = tmp_path.glob("*.whl")
    else:
        require_tool("git")
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm test"):
            call("git", *command.split(), cwd=project)
        source = f"git+{project.as_uri()}"
    call(*pip, "install", "--no-deps", "--target", site, source)
    shutil.copy(ROOT / "examples" / "matmul.py", site)
    script = "from matmul import *; print(kg.__file__, kg.compile(tuned_product(float))([[1, 2]], [[3], [4]]))"
    assert call(sys.executable, "-c", script, cwd=site).split() == [str(site / "kernelgen" / "__init__.py"), "[[11.]]"]
