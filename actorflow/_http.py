"""What Serve's proxy and the dashboard's server share."""

import logging

from aiohttp.http import HttpProcessingError
from aiohttp.web import RequestPayloadError


def _is_news(record: logging.LogRecord) -> bool:
    """A malformed request gets its 400. It is no fault of the application's, and anybody could fill the log so."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | RequestPayloadError))


server_log = logging.getLogger("actorflow.http")
server_log.addFilter(_is_news)
