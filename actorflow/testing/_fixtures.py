"""The plugin's fixtures. Every pytest run loads this, so it imports nothing heavy."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Iterator
from typing import Any

import pytest

from actorflow._store import location
from actorflow.testing._node import TestNode

_LOOP_SCOPES = ("function", "class", "module", "package", "session")


@pytest.fixture
def actorflow_options() -> dict[str, Any]:
    """The options of `actorflow_node`, as for `af.Node`. Override this to give it resources or another `storage`."""
    return {}


@pytest.fixture
def _actorflow_unopened(
    actorflow_options: dict[str, Any], tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> TestNode:
    node = TestNode(**{"storage": tmp_path_factory.mktemp("actorflow")} | actorflow_options)
    monkeypatch.setenv(location.VARIABLE, node.storage)  # For the processes that the test starts.
    return node


@pytest.fixture
def actorflow_node(request: pytest.FixtureRequest, _actorflow_unopened: TestNode) -> Iterator[TestNode]:
    """A node on a temporary store. An `af.Node` that is opened under it is this node.

    It runs on the loop of a pytest-asyncio test, and for any other test on a thread of its own.
    """
    marker = request.node.get_closest_marker("asyncio")
    if marker and inspect.iscoroutinefunction(request.function) and request.config.pluginmanager.has_plugin("asyncio"):
        scope = marker.kwargs.get("loop_scope") or request.config.getini("asyncio_default_test_loop_scope")
        yield request.getfixturevalue(f"_actorflow_on_{scope}_loop")
    else:
        with _actorflow_unopened as node:
            yield node


def pytest_configure(config: pytest.Config) -> None:
    """A fixture's loop is fixed where it is defined, so there is one for each loop that a test may run on."""
    if config.pluginmanager.has_plugin("asyncio"):
        fixtures = {f"_actorflow_on_{scope}_loop": _on_loop(scope) for scope in _LOOP_SCOPES}
        config.pluginmanager.register(type("Loops", (), fixtures)(), "actorflow-loops")


def _on_loop(scope: Any) -> Any:
    import pytest_asyncio

    async def opened(self: object, _actorflow_unopened: TestNode) -> AsyncIterator[TestNode]:
        async with _actorflow_unopened as node:
            yield node

    return pytest_asyncio.fixture(opened, loop_scope=scope, name=f"_actorflow_on_{scope}_loop")
