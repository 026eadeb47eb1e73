"""The logger to give an aiohttp server. It leaves out clients' malformed requests. Importing this imports aiohttp."""

from actorflow._http import server_log

__all__ = ["server_log"]
