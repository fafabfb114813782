"""The manual's Python examples run, and so do the commands in its blocks marked `bash quick`."""

import ast
import re
import runpy
import shlex
from pathlib import Path

import pytest

from tests.helpers import each

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FIRST_READ = [ROOT / "README.md", ROOT / "docs/tutorial.md", ROOT / "docs/library.md"]
EXAMPLES = re.compile(r"```(python|bash quick)\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize(
    "page", each([page for page in PAGES if EXAMPLES.search(page.read_text())], FIRST_READ), ids=lambda page: page.stem
)
def test_the_examples_run(page, command):
    names = {}
    for kind, example in EXAMPLES.findall(page.read_text()):
        if kind == "python":
            exec(example, names)
            continue
        for line in filter(None, example.replace("\\\n", "").splitlines()):
            python, _, module, *arguments = shlex.split(line, comments=True)
            assert python == "python"
            command(module.removeprefix("milgpu."), *arguments, folder=None)


@pytest.fixture(scope="module")
def reference():
    """The names of the program that writes the reference."""
    pytest.importorskip("yaml")
    return runpy.run_path(str(ROOT / "docs/_site/reference.py"))


def test_the_examples_import_only_public_names(reference):
    modules = reference["PUBLIC"]
    public = {*modules, *(f"{module}.{name}" for module in modules for name in reference["public_names"](module))}
    code = [example for page in PAGES for kind, example in EXAMPLES.findall(page.read_text()) if kind == "python"]
    imports = [node for example in code for node in ast.walk(ast.parse(example)) if isinstance(node, ast.ImportFrom)]
    used = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    assert "milgpu.learners.SIL" in used
    assert {name for name in used if name.startswith("milgpu")} - public == set()


def test_the_rule_names_the_modules_of_the_reference(reference):
    named = re.findall(r"`(milgpu[\w.]*)`", (ROOT / "docs/reference.md").read_text())
    assert set(named) == set(reference["PUBLIC"])


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            other = page.parent / target if target else page
            assert other.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", other.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name} links to {target}#{anchor}"


def test_every_page_and_learner_is_listed():
    readme, learners = (ROOT / "README.md").read_text(), (ROOT / "docs/learners.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    assert [path.stem for path in ROOT.glob("conf/learner/*.yaml") if f"`{path.stem}`" not in learners] == []


def test_nothing_tells_users_to_install_our_name_from_an_index():
    texts = [
        path for pattern in ("*.md", "docs/*.md", "conf/**/*.yaml", "milgpu/**/*.py") for path in ROOT.glob(pattern)
    ]
    assert [path.name for path in texts if re.search(r"pip install\s+\W?milgpu", path.read_text())] == []
