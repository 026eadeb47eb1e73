from pathlib import Path

import pytest

SAMPLE = Path(__file__).with_name("plugin_sample.py")


@pytest.mark.parametrize(("mode", "chosen", "count"), [("strict", "test", 11), ("auto", "basic", 3)])
def test_a_users_tests_pass(project, mode, chosen, count):
    project.write("test_shop.py", SAMPLE.read_text())
    project.write("pytest.ini", f"[pytest]\nasyncio_mode={mode}\nasyncio_default_fixture_loop_scope=session")
    options = ["-q", "-Werror", "--tb=short", "-k", chosen, "--basetemp=tmp"]
    assert f"{count} passed" in project.python("-m", "pytest", *options, env={"MODE": mode}).stdout
    assert not (project.path / ".actorflow").exists()


def test_the_plugin_loads_no_database_library_and_needs_no_other_plugin(project):
    source = """
        import sys
        import actorflow as af

        def test_light():
            assert "actorflow.testing" in sys.modules
            assert not {"sqlalchemy", "actorflow.workflow", "uvloop"} & sys.modules.keys()

        def test_plain(actorflow_node):
            assert af.is_initialized()
    """
    assert "2 passed" in project.python("-m", "pytest", "-p", "no:asyncio", project.write("test_it.py", source)).stdout
