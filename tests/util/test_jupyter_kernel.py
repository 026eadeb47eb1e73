"""A real kernel, reached through socket files."""

import sys
import tempfile
import textwrap
from contextlib import ExitStack

import pytest
from jupyter_client import BlockingKernelClient
from jupyter_client.connect import write_connection_file


class Notebook:
    def __init__(self, client):
        self.client, self.printed = client, []

    def run(self, source):
        """Run a cell. Gives the text of its value or error, and keeps what it printed in `printed`."""
        messages = []
        self.client.execute_interactive(textwrap.dedent(source), output_hook=messages.append, timeout=60)
        contents = [message["content"] for message in messages]
        self.printed = "".join(content.get("text", "") for content in contents).splitlines()
        values = [content["data"]["text/plain"] for content in contents if "data" in content]
        return "".join(values + [f"{item['ename']}: {item['evalue']}" for item in contents if "ename" in item])


@pytest.fixture
def notebook(project):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # A socket's path must be short.
        file, _ = write_connection_file(f"{folder}/kernel.json", ip=f"{folder}/kernel", transport="ipc", key=b"test")
        env = {"IPYTHONDIR": folder}
        kernel = project.start("-m", "ipykernel_launcher", "-f", file, env=env, stdout=sys.__stderr__, stderr=None)
        client = BlockingKernelClient(connection_file=file)
        client.load_connection_file()
        client.start_channels(hb=False)  # It would take a kernel that needs a second to start for dead.
        stack.callback(client.stop_channels)
        client.wait_for_ready(60)
        yield Notebook(client)
        client.shutdown()
        assert kernel.wait(60) == 0


def test_a_notebook_runs_the_code_of_its_latest_cells(notebook):
    run = notebook.run
    assert run("import actorflow as af; af.init(num_cpus=1);") == ""
    task = """
        @af.remote
        {kind} work(x):
            return helper(x) + {extra}
    """
    for kind in ("def", "async def"):
        run("def helper(x): return 10 * x")
        run(task.format(kind=kind, extra=1))
        assert run("af.get(work.remote(1))") == run("await work.remote(1)") == "11"
        run(task.format(kind=kind, extra=2))
        assert run("await work.remote(1)") == "12"
        run("def helper(x): return FACTOR * x")
        assert run("await work.remote(1)") == "NameError: name 'FACTOR' is not defined"
        run("FACTOR = 100")
        assert run("await work.remote(1)") == "102"
        run("del FACTOR")

    actor = """
        @af.remote
        class Counter:
            value = 0
            def add(self):
                self.value += {step}
                return self.value
    """
    run(actor.format(step=1))
    assert run("old = Counter.remote(); await old.add.remote()") == "1"
    run(actor.format(step=5))
    assert run("new = Counter.remote(); af.get([old.add.remote(), new.add.remote()])") == "[2, 5]"

    shape = """
        class Shape:
            def sides(self): return {sides}
    """
    run("@af.remote\ndef make(): return Shape(), Shape().sides()")
    run("@af.remote\ndef count(shape): return shape.sides(), isinstance(shape, Shape)")
    for sides in (3, 4):
        run(shape.format(sides=sides))
        assert run("made, sides = await make.remote(); type(made) is Shape, sides") == f"(True, {sides})"
        assert run("await count.remote(Shape())") == f"({sides}, True)"

    run("@af.remote\ndef speak(text): print(text)")
    for text in ("one", "two"):  # Each appears under the cell that waits for it.
        run(f"af.get(speak.remote({text!r}))")
        assert [line.split()[::2] for line in notebook.printed] == [["(speak", text]]
