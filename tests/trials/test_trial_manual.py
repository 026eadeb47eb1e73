import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_examples_of_tune_and_train_run(project):
    text = (DOCS / "tune.md").read_text() + (DOCS / "train.md").read_text()
    result = project.run("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)))
    assert (re.findall(r"^(\w+) FINISHED", result.stdout, re.MULTILINE), result.stderr) == (
        ["descent", "descent", "count"],
        "",
    )
