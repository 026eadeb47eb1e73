import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["tasks-and-actors.md", "coming-from-ray.md"])
def test_the_examples_on_a_page_run_in_order(project, page):
    examples = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    assert examples
    result = project.run("\n".join([*examples, "print('finished')"]))
    assert (result.stdout, result.stderr) == ("finished\n", "")
