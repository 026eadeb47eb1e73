import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["workflows.md", "changing-code.md"])
def test_the_examples_on_a_page_run_in_order(project, page):
    examples = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    assert examples
    assert project.run("\n".join([*examples, "print('finished')"])).stdout == "finished\n"


def test_the_nightly_example_reruns_only_the_failed_partitions(project):
    first, error, resumed = project.python(ROOT / "examples/nightly.py").stdout.splitlines()
    cents = [shop % 100 * 100 + 50 for shop in range(5000)]
    partial = sum(cents) - sum(cents[::125])
    assert first == f"First run: {{'cents': {partial}, 'failed': 40}}, after loading 5000 partitions"
    assert error == "One error: ValueError: invalid literal for int() with base 10: '0,50'"
    assert resumed == f"Resumed: {{'cents': {sum(cents)}, 'failed': 0}}, after loading 40 partitions"


def test_the_agent_example_keeps_its_approval_through_a_kill(project):
    lines = project.python(ROOT / "examples/agent.py").stdout.splitlines()
    assert lines[:4] == [
        "  [tool] find_order(17)",
        "  [tool] read_policy('damage')",
        "Waiting for a person to approve refund(30)",
        "The process died with exit code -9. Starting another, and approving.",
    ]
    assert [line for line in lines[4:] if "[tool]" in line] == ["  [tool] refund(30)"]
    assert [line for line in lines[4:] if "[tool]" not in line] == [
        "Agent: I will look that up.",
        "Agent: The policy allows a refund of 30.",
        "Agent: Your refund was paid.",
        "Result: Your refund was paid.",
    ]
