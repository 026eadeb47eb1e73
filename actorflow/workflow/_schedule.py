"""When a cron expression is due."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


def _zone_name(timezone: Any) -> str:
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

    name = str(timezone or "UTC").strip()
    try:
        return ZoneInfo(name).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        wanted = name.lower().replace(" ", "_")
        if found := next((known for known in available_timezones() if known.lower() == wanted), None):
            return found
        raise ValueError(f"timezone must be a name such as 'Europe/Paris', not {name!r}") from None


class Schedule(NamedTuple):
    """A cron expression, and the name of the time zone in which it is read."""

    cron: str
    timezone: str

    @classmethod
    def parse(cls, cron: str, timezone: Any) -> Schedule:
        from cronsim import CronSimError

        text = " ".join(str(cron).split())
        schedule = cls(_NICKNAMES.get(text.lower(), text), _zone_name(timezone))
        try:
            schedule.next_after(0)
        except CronSimError as error:
            raise ValueError(f"cron={cron!r} is not a cron expression: {error}") from None
        return schedule

    def _times_after(self, moment: float) -> Iterator[datetime]:
        from zoneinfo import ZoneInfo

        from cronsim import CronSim

        # Within a repeated hour cronsim may give a time that has passed, so times are compared as timestamps.
        times = CronSim(self.cron, datetime.fromtimestamp(moment, ZoneInfo(self.timezone)))
        return (time for time in times if time.timestamp() > moment)

    def next_after(self, moment: float) -> float:
        """The first due time after `moment`. Infinite if there is none."""
        return next((time.timestamp() for time in self._times_after(moment)), float("inf"))

    def latest(self, after: float, now: float) -> datetime | None:
        """The last due time in a span. It looks back in growing strides, since the span may hold millions."""
        span, found = 60.0, None
        while found is None:
            for time in self._times_after(max(after, now - span)):
                if time.timestamp() > now:
                    break
                found = time
            if now - span <= after:
                break
            span *= 16
        return found
