"""The manual's examples, and the package as users install it."""

import doctest
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kernelgen as kg

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "doc").glob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if ">>>" in page.read_text()], ids=lambda page: page.name)
def test_the_manuals_examples(page):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    # A closing fence would count as expected output.
    examples = doctest.DocTestParser().get_doctest(page.read_text().replace("```", ""), {}, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=flags).run(examples).failed == 0


def test_the_manual_covers_the_public_names():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in kg.__all__ if name not in manual] == []


@pytest.mark.parametrize("way", ["wheel", "git"])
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
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm test"):
            call("git", *command.split(), cwd=project)
        source = f"git+{project.as_uri()}"
    call(*pip, "install", "--no-deps", "--target", site, source)
    shutil.copy(ROOT / "examples" / "matmul.py", site)
    script = "from matmul import *; print(kg.__file__, kg.compile(tuned_product(float))([[1, 2]], [[3], [4]]))"
    assert call(sys.executable, "-c", script, cwd=site).split() == [str(site / "kernelgen" / "__init__.py"), "[[11.]]"]
