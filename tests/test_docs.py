"""The Python snippets of each page run, in order."""

import pathlib
import re

import jax
import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {
    page.name: snippets
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (snippets := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("name", PAGES)
def test_snippets(name):
    with jax.numpy_dtype_promotion("standard"):  # the default, which Optax needs
        exec(compile("\n".join(PAGES[name]), name, "exec"), {"__name__": name})
