"""Masking credentials in an error's text and in its pickle.

An HTTP library's error holds its request, and repeats parts of it in its message and in its causes. So the credentials
are first collected from the request, and then masked in every string, whichever library's objects hold it.
"""

from __future__ import annotations

import base64
import io
import itertools
import json
import pickle
import re
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any
from urllib.parse import unquote_plus

from actorflow._format import secrets, stored
from actorflow._format.credentials import is_credential_name, is_distinctive

MASK = "***"
_LIBRARIES = ("httpx", "httpcore", "aiohttp", "yarl", "requests", "urllib", "botocore", "tornado", "curl_cffi")
# The patterns are plain strings, so that `re` compiles each on first use and importing this costs nothing.
_USER_INFO = r"://([^/?#\s'\"]+)@"
_PARAMETER = r"[?&]([\w.%-]+)=([^&#\s'\")]+)"
_JSON_FIELD = r'"([\w.-]+)"\s*:\s*"((?:[^"\\]|\\.)+)"'
# A request's header that is not known to be harmless is masked if its value could be a token.
_HARMLESS_HEADER = (
    r"accept.*|content-.*|if-.*|host|origin|range|referer|user-agent|idempotency-key|trace.*|.*-(id|date|version)"
)
_TOKEN = r"(\w+ )?[\w.~+/=:-]{16,}"
_DEEPEST, _MOST_OBJECTS, _WIDEST = 4, 500, 64
_LEAVES = (str, bytes, int, float, type(None), type, FunctionType, ModuleType)
_TEXT_OPCODES = ("SHORT_BINUNICODE", "BINUNICODE")
_BYTES_OPCODES = ("SHORT_BINBYTES", "BINBYTES")


class Masks:
    """The credentials to mask, and what to put in their place."""

    def __init__(self) -> None:
        self._anywhere: dict[str, str] = {}
        self._alone: set[str] = set()  # So short that only a string that holds nothing else is taken for one.

    def add(self, value: str, before: str = "", after: str = "") -> None:
        """Add a credential, with the text that stood around it where it was found."""
        if not value.strip("*"):
            return
        if before or after:
            self._anywhere[before + value + after] = before + MASK + after
        for form in {value, unquote_plus(value)}:
            if is_distinctive(form):
                self._anywhere[form] = MASK
            elif len(form) > 3 and not (before and form.isalpha()):
                self._alone.add(form)

    def add_environment(self) -> None:
        """Add the credentials of this process's environment."""
        for _, value in secrets.in_environment():
            if is_distinctive(value):  # A message may have it as `repr` or JSON spell it.
                self._anywhere |= dict.fromkeys((value, repr(value)[1:-1], json.dumps(value)[1:-1]), MASK)

    def add_urls(self, text: str) -> None:
        """Add the passwords and secret parameters of the URLs in a text."""
        for info in re.findall(_USER_INFO, text):
            user, _, password = info.partition(":")
            if password:
                self.add(password, f"{user}:")
            else:  # A token may be given as the user.
                self.add(user if len(user) >= 16 else "")
        for name, value in re.findall(_PARAMETER, text):
            if is_credential_name(name) or (name in ("appid", "code") and len(value) >= 16):
                self.add(value, f"{name}=")

    def add_requests(self, error: BaseException) -> None:
        """Add the credentials of the HTTP requests that an error or its causes hold."""
        for part in _http_parts(error):
            for read in (self._read_url, self._read_headers, self._read_body):
                with suppress(Exception):  # It is not that kind of part.
                    read(part)

    def _read_url(self, part: Any) -> None:
        if isinstance(password := getattr(part, "password", None), str):
            self.add(password)
        self.add_urls(str(part if type(part).__name__ == "URL" else part.url))

    def _read_headers(self, part: Any) -> None:
        is_request = hasattr(part, "method") and not hasattr(part, "status")
        for name, value in getattr(part.headers, "multi_items", part.headers.items)():
            name, value = _text(name).lower(), _text(value)
            if name == "location":
                self.add_urls(value)
            elif name in ("cookie", "set-cookie"):
                for cookie in value.split(";")[: None if name == "cookie" else 1]:
                    key, _, content = cookie.strip().partition("=")
                    self.add(content, f"{key}=")
            elif is_request and (
                is_credential_name(name) or (re.fullmatch(_TOKEN, value) and not re.fullmatch(_HARMLESS_HEADER, name))
            ):
                self._add_header(value)

    def _add_header(self, value: str) -> None:
        scheme, space, token = value.partition(" ")
        if token:
            self.add(token, scheme + space)
        else:
            self.add(value)
        if scheme.lower() == "basic":
            with suppress(ValueError):
                user, _, password = _text(base64.b64decode(token)).partition(":")
                self.add(password or user)

    def _read_body(self, part: Any) -> None:
        body = vars(part).get("body") or vars(part).get("_content")
        if hasattr(part, "method") and isinstance(body, str | bytes):
            body = _text(body)
            self.add_urls("?" + body)
            for field in re.finditer(_JSON_FIELD, body):
                if is_credential_name(field[1]) and field[1] not in ("key", "keys"):
                    self.add(field[2], body[field.start() : field.start(2)], '"')

    def in_text(self, text: str) -> str:
        if text in self._alone:
            return MASK
        for value, masked in self._longest_first():
            text = text.replace(value, masked)
        return text

    def _longest_first(self) -> list[tuple[str, str]]:
        return sorted(self._anywhere.items(), key=lambda pair: -len(pair[0]))

    def in_pickle(self, data: bytes) -> bytes:
        """The pickle with each string masked, also in the pickles within it. Copies of code are left to `secrets`."""
        if not any(_bytes(value) in data for value in (*self._anywhere, *self._alone)):
            return data
        import pickletools

        masked, source = bytearray(), io.BytesIO(data)
        for opcode, argument, start in pickletools.genops(source):
            if opcode.name in _TEXT_OPCODES:
                masked += _sized(pickle.BINUNICODE, self.in_text(str(argument)).encode(errors="surrogatepass"))
            elif opcode.name in _BYTES_OPCODES and isinstance(argument, bytes):
                masked += _sized(pickle.BINBYTES, self._in_bytes(argument))
            elif opcode.name != "FRAME":  # Frames are optional, and their lengths would be wrong.
                masked += data[start : source.tell()]
        return bytes(masked)

    def _in_bytes(self, data: bytes) -> bytes:
        if stored.is_copy(data):
            return data
        if data.startswith(pickle.PROTO) and data.endswith(pickle.STOP):
            with suppress(ValueError):
                return self.in_pickle(data)
        if _text(data) in self._alone:
            return MASK.encode()
        for value, masked in self._longest_first():  # Bytes keep their length, which their own format may record.
            raw = _bytes(value)
            data = data.replace(raw, _bytes(masked).ljust(len(raw), b"*")[: len(raw)])
        return data


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")


def _bytes(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")


def _sized(opcode: bytes, data: bytes) -> bytes:
    return opcode + struct.pack("<I", len(data)) + data


def _is_http(value: object) -> bool:
    return any(str(kind.__module__).startswith(_LIBRARIES) for kind in type(value).__mro__)


def _http_parts(error: BaseException) -> Iterator[Any]:
    """The objects of HTTP libraries in and near an error. It reads attributes that are set, and no properties."""
    pending: deque[tuple[Any, int]] = deque([(error, 0)])
    seen: dict[int, object] = {}
    while pending:
        value, depth = pending.popleft()
        kind = type(value)
        is_error = issubclass(kind, BaseException)
        if issubclass(kind, _LEAVES) or id(value) in seen or (len(seen) > _MOST_OBJECTS and not is_error):
            continue
        seen[id(value)] = value
        if _is_http(value):
            yield value
        if is_error:
            depth = 0
            members = value.exceptions if issubclass(kind, BaseExceptionGroup) else ()
            pending += [(part, 0) for part in (value.__cause__, value.__context__, *members, value.args)]
        if depth < _DEEPEST:
            pending += [(part, depth + 1) for part in itertools.islice(_contents(value), _WIDEST)]


def _contents(value: Any) -> Any:
    """The items of a container, or the attributes of an object."""
    if type(value) is dict:
        return list(itertools.islice(value.values(), _WIDEST))
    if issubclass(type(value), tuple | list):
        return value
    with suppress(Exception):
        return _contents(object.__getattribute__(value, "__dict__"))
    return ()


def masks_for(error: BaseException, text: str) -> Masks:
    """The masks for the credentials of an error's requests, of the URLs in its text, and of the environment."""
    masks = Masks()
    masks.add_requests(error)
    masks.add_urls(text)
    masks.add_environment()
    return masks


def without_credentials(text: str, error: BaseException) -> str:
    """Mask the credentials in text about an error, even those that are ordinary words, which is safe in text."""
    text = masks_for(error, text).in_text(text)
    for _, value in secrets.in_environment():
        text = re.sub(secrets.pattern_of(value), MASK, text) if value in text else text
    return text


def portable_fields(error: BaseException, fields: dict[str, Any]) -> dict[str, Any]:
    """An HTTP error's fields without the open connection, with which it could not be pickled and keep its type."""
    kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__}
    if "urllib.error.HTTPError" in kinds:
        body = io.BytesIO()
        return fields | {"fp": body, "file": body, "_closer": body}
    if "aiohttp.client_exceptions.ClientResponseError" in kinds:
        return fields | {"history": (), "args": (fields.get("request_info"), ())}
    return fields
