"""What the commands share: their options, their node, and how they print."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from typing import Annotated, Any, NoReturn

import typer

import actorflow as af
from actorflow._store.records import printable
from actorflow.exceptions import ActorflowError

Storage = Annotated[
    str | None,
    typer.Option(help="The store: a folder or a database URL. [default: $ACTORFLOW_STORAGE, else ./.actorflow]"),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
storage_before_command: str | None = None

_STYLES = {"SUCCESSFUL": "green", "RUNNING": "cyan", "FAILED": "red", "BLOCKED": "bold red", "RESUMABLE": "yellow"}
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_UNIT_NAMES = ["milliseconds", "seconds", "secs", "minutes", "mins", "hours", "hrs", "days", "weeks"]
_AMOUNT = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*")


def group(help: str | None = None) -> typer.Typer:
    return typer.Typer(help=help, no_args_is_help=True, rich_markup_mode=None)


def fail(message: object, code: int = 1) -> NoReturn:
    print(f"actorflow: {printable(str(message))}", file=sys.stderr)
    raise typer.Exit(code)


@contextmanager
def errors_reported() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ActorflowError as error:
        fail(error)
    except (ValueError, TypeError) as error:
        fail(error, 2)


@contextmanager
def node(storage: str | None, **options: Any) -> Iterator[None]:
    """A node that runs nothing itself: it reads the store, and gives any work to a manager."""
    with errors_reported(), af.init(storage=storage or storage_before_command, **options):
        yield


def ask(method: str | Callable[..., Any], *args: Any) -> Any:
    """Call a method of the node's `Runs`, or an async function of the node."""
    from actorflow.workflow._bridge import blocking

    return blocking("", "", method, *args)


def duration(text: str) -> float:
    """Seconds, from the likes of `30d`, `1h30m` or `2 weeks`."""
    lowered = text.lower()
    parts = list(_AMOUNT.finditer(lowered))
    if not parts or "".join(part[0] for part in parts) != lowered:
        raise ValueError(f"{text!r} is not a duration; give a number and a unit, such as 30d, 12h or 90s")
    total = 0.0
    for part in parts:
        if part[2] not in _UNITS and part[2].removesuffix("s") + "s" not in _UNIT_NAMES:
            raise ValueError(f"{text!r} has the unit {part[2]!r}; use one of {', '.join(_UNITS)}")
        total += float(part[1]) * _UNITS["ms" if part[2].startswith(("ms", "mil")) else part[2][0]]
    return total


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{text[:200]!r} is not JSON ({error}); text needs quotes of its own, as in '\"text\"'"
        ) from None


def _plain(value: Any) -> Any:
    """The nearest JSON to what is not JSON."""
    if isinstance(value, date):
        return value.isoformat()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if convert := getattr(value, "model_dump", None) or getattr(value, "tolist", None):
        return convert()
    return list(value) if isinstance(value, set | frozenset) else repr(value)


def print_json(value: Any) -> None:
    try:
        text = json.dumps(value, default=_plain, indent=2, allow_nan=False)
    except (TypeError, ValueError):  # A key that JSON cannot have, a cycle, or a NaN.
        text = json.dumps(repr(value))
    print(text)


def cell(value: Any) -> str:
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    return "" if value is None else printable(str(value)).replace("\n", "\\n")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    # Ids are for copying, so nothing is cut short, and in a pipe nothing is folded.
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(text, _STYLES.get(text, "")) for text in map(cell, row)))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def elapsed(start: datetime | None, end: datetime | None) -> str | None:
    if not start:
        return None
    seconds = max(((end or datetime.now().astimezone()) - start).total_seconds(), 0)
    size, unit = next(
        ((size, unit) for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)) if seconds >= size),
        (0.001, "ms"),
    )
    return f"{seconds / size:.1f} {unit}"
