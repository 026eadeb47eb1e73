"""The errors that Serve raises itself. An error raised by a handler reaches a handle's caller as it is."""

from actorflow.exceptions import ActorflowError, TaskCancelledError

__all__ = [
    "BackPressureError",
    "DeploymentFailedError",
    "DeploymentUnavailableError",
    "RayServeException",
    "RequestCancelledError",
    "ServeError",
]


class ServeError(ActorflowError):
    """The base of the errors below. Raised itself if Serve is not running, or lacks the application asked for."""


class DeploymentFailedError(ServeError, RuntimeError):
    """An application did not become ready. The message has the traceback of the replica that failed."""


class DeploymentUnavailableError(ServeError):
    """The deployment has no replica, and none is on its way. Over HTTP this is a 503."""


class BackPressureError(ServeError):
    """`max_queued_requests` requests already wait for the deployment. Over HTTP this is a 503."""


# Ray's names.
RayServeException = ServeError
RequestCancelledError = TaskCancelledError
