"""Checking users' options and arguments, so that a library refuses bad ones in the same words as the core.

A `Check` takes an option's name and its value. It returns the value to use, or raises `TypeError` or `ValueError`.
`Definition` is the base of what a decorator puts in place of a function or class, and lets that be pickled.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from actorflow._api.functions import Checker, signature_of
from actorflow._format.naming import Definition
from actorflow._model import options as opts
from actorflow._model.options import (
    Check,
    Duration,
    amount,
    checked,
    one_of,
    optional_seconds,
    refuse_unknown,
    seconds,
    text,
    whole,
)
from actorflow._system.paths import new_path

__all__ = [
    "Check",
    "Definition",
    "Duration",
    "actor_options",
    "amount",
    "arguments",
    "checked",
    "new_path",
    "one_of",
    "optional_seconds",
    "refuse_unknown",
    "seconds",
    "signature_of",
    "task_options",
    "text",
    "whole",
]


def task_options(what: str, options: dict[str, Any]) -> None:
    """Raise unless a task would accept these options."""
    checked(options, opts.TASK, what)


def actor_options(what: str, options: Mapping[str, Any], allowed: Collection[str], modes: Collection[str]) -> None:
    """Raise unless an actor would accept these options, and each is `allowed`, and its `mode` is among `modes`."""
    checks = {option: opts.ACTOR[option] for option in allowed} | {"mode": one_of(*modes)}
    opts.resolve(checked(dict(options), checks, what))


def arguments(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise `TypeError` unless `function` can be called with these arguments."""
    Checker(name, signature_of(function)).check(args, kwargs)
