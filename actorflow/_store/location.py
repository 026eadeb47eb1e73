"""Making sense of `storage`, without opening anything."""

from __future__ import annotations

import os
import re

from actorflow.exceptions import StoreError

VARIABLE = "ACTORFLOW_STORAGE"
FILE_NAME = "actorflow.db"
_SQLITE = "sqlite:///"
_URL = re.compile(r"([a-z][a-z0-9]*)(?:\+\w+)?://(.*)", re.IGNORECASE | re.DOTALL)


def locate(storage: str | os.PathLike[str] | None) -> str:
    """The store's URL in one normal form, with an absolute path."""
    given = os.fspath(storage or os.environ.get(VARIABLE) or ".actorflow").strip()
    if len(given) > 1 and given[0] == given[-1] and given[0] in "'\"":
        given = given[1:-1]
    if match := _URL.fullmatch(given):
        scheme, rest = match[1].lower(), match[2]
        if scheme in ("postgres", "postgresql"):
            return f"postgresql://{rest}"
        if scheme == "sqlite" and rest.startswith("/") and rest[1:] and ":memory:" not in rest:
            return _SQLITE + os.path.realpath(os.path.expanduser(rest[1:].partition("?")[0]))
        if scheme != "file":
            raise StoreError(f"storage must be a folder, a sqlite:///FILE URL or a PostgreSQL URL, not {shown(given)}")
        given = rest
    path = os.path.realpath(os.path.expanduser(given))
    is_file = os.path.isfile(path) or (path.endswith((".db", ".sqlite", ".sqlite3")) and not os.path.isdir(path))
    return _SQLITE + (path if is_file else os.path.join(path, FILE_NAME))


def file_of(url: str) -> str | None:
    return url.removeprefix(_SQLITE) if url.startswith(_SQLITE) else None


def may_exist(url: str) -> bool:
    path = file_of(url)
    return path is None or os.path.exists(path)


def shown(url: str) -> str:
    """The store's name for a message, without its password."""
    if path := file_of(url):
        return path.removesuffix(os.sep + FILE_NAME)
    return re.sub(r"(?i)(password=)[^&\s]*", r"\1***", re.sub(r"(://[^:/@]*):.*@", r"\1:***@", url))
