"""How many replicas a load calls for. There is no I/O here, and the time is an argument."""

from __future__ import annotations

import math
from collections import deque

from actorflow.serve.config import AutoscalingConfig


class Autoscaler:
    """Follows the load of one deployment, by the rules in `AutoscalingConfig`."""

    def __init__(self, config: AutoscalingConfig) -> None:
        self.config = config
        self._samples: deque[tuple[float, int]] = deque()
        self._requests, self._used_at = 0, -math.inf
        self._direction, self._since = 0, 0.0

    def bounded(self, count: int) -> int:
        return min(max(count, self.config.min_replicas), self.config.max_replicas)

    def decide(self, current: int, load: int, requests: int, now: float) -> int:
        """The number of replicas to have now.

        `load` is the requests that run or wait just now, and `requests` counts all that have ever come.
        """
        config, samples = self.config, self._samples
        if load or requests != self._requests:  # Short requests fall between the samples.
            self._requests, self._used_at = requests, now
        if not samples or now - samples[-1][0] >= config.metrics_interval_s:
            samples.append((now, load))
        while len(samples) > 1 and samples[0][0] < now - config.look_back_period_s:
            samples.popleft()
        if load and not current:
            return 1
        mean = sum(sample for _, sample in samples) / len(samples)
        in_use = now - self._used_at <= config.look_back_period_s
        needed = self.bounded(max(math.ceil(mean / config.target_ongoing_requests), in_use))
        direction = (needed > current) - (needed < current)  # 1 is up, and -1 is down.
        if direction != self._direction:
            self._direction, self._since = direction, now
        if now - self._since < (config.upscale_delay_s if direction > 0 else config.downscale_delay_s):
            return current
        self._direction = 0
        return needed
