import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", ["durable-actors.md", "transactions.md"])
def test_the_examples_on_a_page_run(project, page):
    assert "assert" in examples(page)
    warnings = project.run(examples(page)).stderr.splitlines()
    assert [line for line in warnings if "3.51.3" not in line] == []


def test_the_tests_on_the_testing_page_pass(project):
    assert "3 passed" in project.python("-m", "pytest", project.write("test_page.py", examples("testing.md"))).stdout
