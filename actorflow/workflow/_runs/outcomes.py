"""Turning the stored outcome of a run into a value or an error."""

from __future__ import annotations

import json
import logging
from typing import Any, cast

from actorflow._store.records import Finish
from actorflow.exceptions import SerializationError, TaskError, WorkflowBlockedError, WorkflowCancellationError
from actorflow.workflow._replay.answers import Answers
from actorflow.workflow._stored import decode

# For a run that goes on without a person having said anything about its steps.
NO_ANSWERS = Answers(strict=False)
log = logging.getLogger("actorflow")


def error_from(finish: Finish) -> Exception | None:
    """The error to raise for a run that has no result."""
    if finish.status == "FAILED":
        try:
            return cast(Exception, decode(finish.result))
        except SerializationError:
            return TaskError("Exception", finish.error or "", finish.error or "")
    if finish.status == "CANCELED":
        return WorkflowCancellationError(finish.id, f"has no result: {finish.error or 'it was cancelled'}")
    if finish.status != "SUCCESSFUL":
        return WorkflowBlockedError(finish.id, f"is {finish.status}: {finish.error}")
    return None


def value_from(finish: Finish) -> Any:
    """Give a run's result, or raise its error."""
    if error := error_from(finish):
        raise error
    return decode(finish.result)


def log_unread(workflow_id: str, status: str, unread: str | None) -> None:
    """Warn of the messages that a run has ended without receiving. `unread` is JSON: their counts by topic."""
    if unread:
        counts = ", ".join(f"{count} on {topic!r}" for topic, count in json.loads(unread).items())
        kept = "; they are kept for its resume" if status == "FAILED" else ""
        log.warning(
            "workflow %r ended as %s with messages that it never received: %s%s", workflow_id, status, counts, kept
        )
