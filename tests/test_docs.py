"""The Python snippets of each page run, in order, and so do the examples in the docstrings."""

import doctest
import inspect
import pathlib
import re

import pytest
from test_promises import MODULES

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {
    page.name: snippets
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (snippets := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(value := getattr(module, name))
}


@pytest.fixture(autouse=True)
def as_a_reader_runs_them(lenient, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")


def run(name, snippets):
    variables = {"__name__": name}
    exec(compile("\n".join(snippets), name, "exec"), variables)
    return variables


@pytest.mark.parametrize("name", [name for name in PAGES if name != "tutorial.md"])
def test_snippets(name):
    run(name, PAGES[name])


def test_the_tutorial_gives_what_it_promises():
    results = run("tutorial.md", PAGES["tutorial.md"])
    assert results["validation_loss"] < 1.8
    assert 0 < abs(results["quantized_loss"] - results["validation_loss"]) < 0.01
    words, known = results["written"].split(), set(results["text"].split())
    assert sum(word in known for word in words) > len(words) / 2


def test_the_reference_lists_every_public_name_once():
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))
    assert sorted(re.findall(r"^::: (\S+)", pages, re.MULTILINE)) == sorted(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_has_an_example_that_runs(name, keras):
    page = (ROOT / "docs/reference/functions.md").read_text("utf-8")
    imports = run("imports", re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, imports, name, None, None)
    results = doctest.DocTestRunner().run(test)
    assert results.attempted and not results.failed
