import re

from manual_support import EXAMPLES, ROOT, prose

# The test file that runs each example. Those that need a server or PyTorch are with the tests that set those up.
TESTED_IN = {
    "agent.py": "manual/test_examples.py",
    "aiohttp_app.py": "web/test_web_servers.py",
    "demo.py": "cli/test_commands.py",
    "nightly.py": "manual/test_examples.py",
    "order_service/orders.py": "web/test_web_servers.py",
    "order_service/payments.py": "web/test_web_servers.py",
    "serve_digits.py": "manual/test_examples.py",
    "train_digits.py": "trials/test_torch_training.py",
    "word_index.py": "cli/test_commands.py",
}


def test_every_example_has_a_test_and_is_in_the_readme():
    assert {str(path.relative_to(EXAMPLES)) for path in EXAMPLES.rglob("*.py")} == set(TESTED_IN)
    for example, tests in TESTED_IN.items():
        source = (ROOT / "tests" / tests).read_text().replace(f'"{example}": ', "")  # The table above does not count.
        assert example.rpartition("/")[2] in source, f"{tests} does not run {example}"
        assert f"(examples/{example.partition('/')[0]}" in prose("README.md")


def test_the_nightly_example_reruns_only_the_failed_partitions(project):
    first, error, resumed = project.python(EXAMPLES / "nightly.py").stdout.splitlines()
    cents = [shop % 100 * 100 + 50 for shop in range(5000)]
    partial = sum(cents) - sum(cents[::125])
    assert first == f"First run: {{'cents': {partial}, 'failed': 40}}, after loading 5000 partitions"
    assert error == "One error: ValueError: invalid literal for int() with base 10: '0,50'"
    assert resumed == f"Resumed: {{'cents': {sum(cents)}, 'failed': 0}}, after loading 40 partitions"


def test_the_agent_example_keeps_its_approval_through_a_kill(project):
    lines = project.python(EXAMPLES / "agent.py").stdout.splitlines()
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


def test_the_serve_example_classifies_digits_in_batches(project):
    right, _, largest_batch = map(int, re.findall(r"\d+", project.python(EXAMPLES / "serve_digits.py").stdout))
    assert right >= 190
    assert 1 < largest_batch <= 32
