"""What the API takes and gives. The same classes check requests and describe them in OpenAPI."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, StrictBool

from actorflow._model import options as opts
from actorflow._store.records import RunInfo, Status, StepInfo

Text = Annotated[
    str,
    AfterValidator(lambda text: opts.text("it", text)),
    Field(json_schema_extra={"minLength": 1, "maxLength": 512}),
]
Seconds = Annotated[float, Field(ge=0, le=1e9, strict=True)]
Steps = Text | list[Text | Annotated[int, Field(ge=0, lt=2**31, strict=True)]]


class Given(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Filters(Given):
    status: str | None = None
    """One status, or several with commas."""
    name: Text | None = None
    since: str | None = None
    """A duration such as `2h`, or an ISO date or time."""
    waiting_for: Text | None = None
    """A topic."""
    metadata: str | None = None
    """A JSON object, all of whose entries a run's metadata must have."""
    limit: int = Field(100, ge=1, le=1000)
    after: Text | None = None
    """The `next` of the previous page."""


class OneRun(Given):
    id: Text


class Wait(OneRun):
    timeout: float = Field(0, ge=0, le=300)
    """Seconds to wait for the run to end."""


class Stream(OneRun):
    name: Text
    offset: int = Field(0, ge=0, le=1 << 53)
    """The first item to send. The header `Last-Event-ID` overrides it."""


class Start(Given):
    workflow: Text
    """A name from `/api/workflows`."""
    id: Text | None = None
    """Starting one id again gives the same run."""
    args: list[JsonValue] = []
    kwargs: dict[str, JsonValue] = {}
    metadata: dict[str, JsonValue] | None = None
    timeout: Seconds | None = None
    delay: Seconds | None = None
    key: Text | None = None
    """For a workflow with a queue."""
    priority: int | None = Field(None, gt=-(2**31), lt=2**31, strict=True)


class Message(Given):
    topic: Text
    value: JsonValue = None
    key: Text | None = None
    """A message with a key that was sent before is dropped."""


class Cancel(Given):
    kill: StrictBool = False
    """Stop it now, with no clean-up."""


class Resume(Given):
    retry_failed: StrictBool = False
    """Retry every failed step, caught or not."""
    keep: Steps = []
    """Steps that came after the failure and whose results stand: names, indexes, or `all`."""
    rerun: Steps = []
    """Steps to run again: names, indexes, or `all` for all that came after the failure; `this` for a blocking call."""


class Fork(Given):
    from_step: int = Field(ge=0, lt=2**31, strict=True)
    """The index of the first step to run again."""
    id: Text | None = None
    """Of the new run."""
    keep: Steps = []
    rerun: Steps = []


class Workflows(BaseModel):
    workflows: list[str]


class RunPage(BaseModel):
    runs: list[RunInfo]
    next: str | None


class RunDetail(BaseModel):
    run: RunInfo
    steps: list[StepInfo]


class Accepted(BaseModel):
    id: str


class Sent(BaseModel):
    sent: bool


class Result(BaseModel):
    id: str
    status: Status
    result: Any = None
    error: str | None = None


class Problem(BaseModel):
    type: str
    message: str


class Failure(BaseModel):
    error: Problem
