"""The settings of the HTTP proxy and of autoscaling."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from actorflow._library import checks

__all__ = ["AutoscalingConfig", "HTTPOptions"]

T = TypeVar("T")


def positive(name: str, value: Any) -> float:
    """Check for a number or a duration above 0."""
    if not (number := checks.seconds(name, value)):
        raise ValueError(f"{name} must be above 0")
    return number


def _normalise(config: Any, by_name: Mapping[str, checks.Check]) -> None:
    """Check each field of a frozen dataclass, and replace it with what its check returns."""
    for field in dataclasses.fields(config):
        if (value := getattr(config, field.name)) is not None or field.default is not None:
            object.__setattr__(config, field.name, by_name[field.name](field.name, value))


def as_config(kind: type[T], name: str, given: Any) -> T:
    """`given` if it is a `kind`, or else a `kind` made from that dict."""
    if isinstance(given, kind):
        return given
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict or a {kind.__name__}, not {given!r}")
    checks.refuse_unknown(given, kind.__annotations__, name)
    return kind(**given)


@dataclasses.dataclass(frozen=True)
class HTTPOptions:
    """Port 0 takes a free one. A body past `max_request_body_size` bytes gets a 413."""

    host: str = "127.0.0.1"
    port: int = 8000
    request_timeout_s: float | None = None
    keep_alive_timeout_s: float = 90
    max_request_body_size: int = 100_000_000

    def __post_init__(self) -> None:
        times = dict.fromkeys(("request_timeout_s", "keep_alive_timeout_s"), positive)
        _normalise(
            self, {"host": checks.text, "port": checks.whole(0), "max_request_body_size": checks.whole(1), **times}
        )
        if self.port > 65535:
            raise ValueError(f"port must be from 0 to 65535, not {self.port}")


@dataclasses.dataclass(frozen=True)
class AutoscalingConfig:
    """Keep as many replicas as give each `target_ongoing_requests`, counting requests that run and that wait.

    The load is sampled every `metrics_interval_s` and averaged over `look_back_period_s`. The number changes once that
    has called for more replicas throughout `upscale_delay_s`, or for fewer throughout `downscale_delay_s`.
    """

    min_replicas: int = 1
    initial_replicas: int | None = None
    max_replicas: int = 1
    target_ongoing_requests: float = 2
    metrics_interval_s: float = 0.25
    look_back_period_s: float = 30
    upscale_delay_s: float = 30
    downscale_delay_s: float = 600

    def __post_init__(self) -> None:
        by_name: dict[str, checks.Check] = {"max_replicas": checks.whole(1)}
        by_name |= dict.fromkeys(("min_replicas", "initial_replicas"), checks.whole(0))
        by_name |= dict.fromkeys(("target_ongoing_requests", "metrics_interval_s", "look_back_period_s"), positive)
        _normalise(self, by_name | dict.fromkeys(("upscale_delay_s", "downscale_delay_s"), checks.seconds))
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"min_replicas ({self.min_replicas}) is above max_replicas ({self.max_replicas})")
        if self.initial_replicas is not None and not self.min_replicas <= self.initial_replicas <= self.max_replicas:
            raise ValueError(f"initial_replicas ({self.initial_replicas}) must be from min_replicas to max_replicas")
