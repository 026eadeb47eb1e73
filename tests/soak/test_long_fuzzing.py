from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


@pytest.mark.parametrize("file", ["cluster/test_fuzzed_links.py", "web/test_fuzzed_requests.py"])
def test_a_hundred_times_the_fuzzing_finds_nothing(project, file):
    options = "--timeout", 1500, "--basetemp", project.path / "fuzzing", "--capture", "no"
    print(project.python("-m", "pytest", *options, TESTS / file, env={"FUZZ_SCALE": "100"}, timeout=3000).stdout)
