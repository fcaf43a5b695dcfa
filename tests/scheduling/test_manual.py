"""The code of the manual's pages on operations and scheduling runs, and prints what they show."""

import doctest
import re
from pathlib import Path

import pytest

import fuser
from fuser.ir.tensor import Tensor

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["../README.md", "operations.md", "scheduling.md", "blackwell.md"])
def test_the_code_runs_as_shown(page):
    blocks = re.findall(r"```(python|pycon)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert blocks
    names = {}
    for language, code in blocks:
        if language == "python":
            exec(code, names)
            continue
        session = doctest.DocTestParser().get_doctest(code, names, page, page, 0)
        assert not doctest.DocTestRunner().run(session, clear_globs=False).failed
        names = session.globs


def undocumented(page, names):
    text = (DOCS / page).read_text()
    return [name for name in names if not re.search(rf"`(\w+\.)?{name}[`(]", text)]


def test_every_operation_is_described():
    assert undocumented("operations.md", fuser.ops.__all__) == []


def test_every_primitive_and_helper_is_described():
    primitives = [name for name, value in vars(Tensor).items() if hasattr(value, "__wrapped__")]
    assert "compute_at" in primitives
    assert undocumented("scheduling.md", [*primitives, *fuser.scheduler.__all__]) == []
