"""`@workflow.define`, and queues."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import logging
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, Self, TypeVar, overload

from actorflow._api.functions import Checker, signature_of
from actorflow._format.naming import Definition
from actorflow._model import identity, runtime
from actorflow._model import options as opts
from actorflow._model.graph import Bound
from actorflow._store.records import APP_ROUTE, Limits, metadata_text
from actorflow.workflow import _programs
from actorflow.workflow._bridge import on_node
from actorflow.workflow._handle import Run, value_from
from actorflow.workflow._replay import patches
from actorflow.workflow._replay.body import Body
from actorflow.workflow._replay.comparing import Asked, arguments_fingerprint
from actorflow.workflow._replay.steps import Step, defer
from actorflow.workflow._requests import Arguments, Request, first_fingerprint, parameter_names, request_of, travels
from actorflow.workflow._schedule import Schedule

P = ParamSpec("P")
R = TypeVar("R")
MAX_METADATA = 64_000
log = logging.getLogger("actorflow")


@dataclasses.dataclass(frozen=True)
class Queue:
    """Limits for the runs or steps that are given it as `queue=`. They hold across all nodes of a store.

    At most `concurrency` go at once, at most `per_key` of those with one `key`, and at most `count` start in any
    `seconds` for `rate=(count, seconds)`. A run keeps its slot until it ends, even while it waits.
    """

    name: str
    concurrency: int | None = None
    per_key: int | None = None
    rate: tuple[int, opts.Duration] | None = None

    def __post_init__(self) -> None:
        opts.text("a queue's name", self.name)
        for name in ("concurrency", "per_key"):
            if getattr(self, name) is not None:
                opts.whole(1)(name, getattr(self, name))
        if self.rate is not None:
            if not isinstance(self.rate, tuple | list) or len(self.rate) != 2:
                raise TypeError(f"rate must be (count, seconds), not {self.rate!r}")
            rate = opts.whole(1)("the count of a rate", self.rate[0]), opts.seconds("a rate's period", self.rate[1])
            object.__setattr__(self, "rate", rate)

    def _limits(self) -> Limits:
        return Limits(self.name, self.concurrency, self.per_key, *(self.rate or ()))


def check_metadata(name: str, value: Any) -> str:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must be a dict with text as its keys, not {value!r}")
    try:
        text = metadata_text(json.loads(json.dumps(dict(value))))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be JSON data: {error}") from None
    if len(text) > MAX_METADATA:
        raise ValueError(f"{name} is {len(text):,} characters as JSON, past the limit of {MAX_METADATA:,}")
    return text


_RUN_OPTIONS: dict[str, opts.Check] = {
    "workflow_id": opts.text,
    "metadata": check_metadata,
    "timeout": opts.optional_seconds,
    "queue": opts.queue,
    "priority": opts.whole(1 - 2**31),
    "key": opts.text,
    "delay": opts.seconds,
    "connection": lambda name, value: value,
}


def run_options(given: Mapping[str, Any]) -> dict[str, Any]:
    return opts.checked(given, _RUN_OPTIONS, "a workflow")


class StartChild(NamedTuple):
    request: Request
    wait: bool


class Workflow(Definition, Generic[P, R]):
    """An `async def` whose remote calls are recorded, so that it can go on where it was after any crash."""

    _caches = (*Definition._caches, "_checker", "_source", "_replaced", "_node_id", "_patch_count")
    _checker: Checker | None = None
    _source: _programs.Source | None = None
    _replaced = False  # A later definition has taken its name, and nobody has been told.
    # Of one that a function made and did not name: what it closed over, and a mark of this very one.
    _variety: dict[str, str] | None = None
    _serial: str | None = None
    _node_id: str | None = None
    _identity = ""  # Empty if it has a `name`, or is a copy that format 1 stored.

    def __init__(
        self, body: Callable[P, Awaitable[R]], name: str | None, given: dict[str, Any], schedule: Schedule | None
    ) -> None:
        if isinstance(body, str):
            raise TypeError(f"write @workflow.define(name={body!r}), not @workflow.define({body!r})")
        if not inspect.iscoroutinefunction(body):
            raise TypeError(f"@workflow.define goes on an `async def`, which {getattr(body, '__name__', body)} is not")
        super().__init__(body)
        self.name = opts.text("name", name) if name is not None else self.__name__
        self._base, self._given, self._schedule = self, given, schedule
        self._identity = "" if name else identity.identify(self)
        self._home = APP_ROUTE + (name or ":".join(self._address))
        if schedule:
            self._check((None,), {})
            self._require_own_schedule()
        _programs.register(self, name is not None)

    @functools.cached_property
    def _patch_count(self) -> int:
        return patches.count_in(self.__wrapped__)

    def _require_own_schedule(self) -> None:
        """A schedule goes by the workflow's name. One file may still be both the script and an imported module."""
        for other in list(_programs.defined.values()):
            if other._schedule and other.name == self.name and other._home != self._home:
                files = {os.path.realpath(inspect.getfile(inspect.unwrap(item))) for item in (self, other)}
                if len(files) > 1:
                    raise ValueError(
                        f"{' and '.join(sorted(files))} each have a cron workflow named {self.name}; give one another "
                        "with @workflow.define(name=...)"
                    )

    def options(self, **options: Any) -> Self:
        """Options for a run: workflow_id, metadata, timeout, queue, priority, key, delay and connection."""
        return self._varied(_given=self._given | run_options(options))

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        base = self._base
        base._checker = base._checker or Checker(self.name, signature_of(self.__wrapped__))
        try:
            base._checker.check(args, kwargs)
        except TypeError as error:
            if option := next((name for name in kwargs if name in _RUN_OPTIONS and repr(name) in str(error)), None):
                raise TypeError(f"{error}; an option goes in {self.__name__}.options({option}=...)") from None
            raise

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        base = self._base
        if base._replaced and not travels():
            base._replaced = False
            log.warning(
                "the workflow %s was defined again, and after a restart its runs go on with the later definition; if "
                "these are different workflows, give each its own with @workflow.define(name=...)",
                self.name,
            )
        if base._variety is not None and not travels() and base._node_id != (node_id := runtime.current().node_id):
            _programs.require_distinct(base, node_id)
            base._node_id = node_id
        if travels() or not base._source:  # A copy that will be run has the globals as they are now.
            base._source = _programs.capture([base], False, self._home, travels())
        return request_of(self.name, base._source, (args, kwargs), self._by_name(args, kwargs), self._given)

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """One spelling for arguments, whether they were given by position or by name."""
        if not kwargs:
            return args, kwargs
        bound = inspect.signature(self.__wrapped__, follow_wrapped=False).bind(*args, **kwargs)
        return bound.args, bound.kwargs

    def _child(self, body: Body, wait: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
        if self._given.get("connection"):
            raise TypeError("connection= cannot be used in a workflow's body")

        def issue(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            request = self._request(args, kwargs)
            if not body.unfinished:
                body.call(self._as_step(body, request, wait, (args, kwargs)), StartChild(request, wait), step)

        return defer(body, issue, args, kwargs)

    def _as_step(self, body: Body, request: Request, wait: bool, given: Arguments) -> Asked:
        child_id, (args, kwargs), check = self._given.get("workflow_id"), self._by_name(*given), request.fingerprint
        if not body.row.format:
            parts = (first_fingerprint(self.name, False, (args, kwargs)),) if check else given
            check = arguments_fingerprint(self.name, (child_id, *parts), {}, None)
        elif child_id:
            kwargs, check = kwargs | {"workflow_id": child_id}, b""
        names = functools.partial(parameter_names, request.source)
        name = self.name if wait else f"{self.name}.start"
        return Asked(name, args, kwargs, self._identity, None, names, check, is_child=True, child_id=child_id)

    async def start(self, /, *args: P.args, **kwargs: P.kwargs) -> Run[R]:
        """Start a run, and give its handle once the start is on disk. In a body, the new run is independent."""
        self._check(args, kwargs)
        if isinstance(within := runtime.scope.get(), Body):
            return await self._child(within, False, args, kwargs)  # type: ignore[no-any-return]
        request = self._request(args, kwargs)
        if self._given.get("connection") is not None:
            from actorflow.workflow._transactional_start import start_within

            return Run(await start_within(self._given["connection"], request))
        return Run(*await on_node("start", request))

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Start a run and wait for its result. In a body, it is a child, which is cancelled with its parent."""
        self._check(args, kwargs)
        if isinstance(within := runtime.scope.get(), Body):
            return await self._child(within, True, args, kwargs)  # type: ignore[no-any-return]
        if self._given.get("connection") is not None:
            raise TypeError(f"the run cannot begin before your transaction commits; use {self.__name__}.start(...)")
        return value_from(await on_node("run", self._request(args, kwargs)))  # type: ignore[no-any-return]

    def bind(self, *args: Any, **kwargs: Any) -> Bound[R]:
        """A node of a graph, for `workflow.run` and `workflow.run_async`."""
        self._check(args, kwargs)
        return Bound(self, args, kwargs)

    if not TYPE_CHECKING:  # Or a type checker would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if name not in ("remote", "run", "run_async"):
                return object.__getattribute__(self, name)
            own = self.__name__
            raise AttributeError(
                f"{own} is a workflow: in place of {own}.{name}(...), write `await {own}(...)`, "
                f"`await {own}.start(...)` or, in a script, workflow.run({own}.bind(...))"
            )

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"


@overload
def define(body: Callable[P, Coroutine[Any, Any, R]], /) -> Workflow[P, R]: ...
@overload
def define(
    *,
    name: str | None = None,
    timeout: opts.Duration | None = None,
    queue: Queue | None = None,
    cron: str | None = None,
    timezone: Any = None,
) -> Callable[[Callable[P, Coroutine[Any, Any, R]]], Workflow[P, R]]: ...
def define(
    body: Any = None, /, *, name: str | None = None, cron: str | None = None, timezone: Any = None, **options: Any
) -> Any:
    """Make a workflow of an `async def`. In its body every remote call is a recorded step.

    With a `name`, runs find the workflow by that alone, wherever its code moves. A function that makes several
    workflows should name each: without names they are told apart only by the data that they close over.
    With `cron`, every node that adopts work calls it at the due times, read in `timezone` (UTC by default).
    """
    opts.refuse_unknown(options, ("name", "timeout", "queue", "cron", "timezone"), "workflow.define")
    if timezone is not None and cron is None:
        raise ValueError("timezone says how to read cron, so it needs cron= as well")
    given, schedule = run_options(options), None if cron is None else Schedule.parse(cron, timezone)
    if body is None:
        return lambda body: Workflow(body, name, given, schedule)
    return Workflow(body, name, given, schedule)
