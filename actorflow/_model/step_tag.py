"""What a call knows of the workflow step that it belongs to."""

from hashlib import blake2b
from typing import NamedTuple


class StepTag(NamedTuple):
    """Identifies a step. It goes with the step's call, and with the calls that it makes, wherever they run."""

    workflow_id: str
    run: int
    epoch: int
    seed: int
    name: str
    fingerprint: bytes
    repeat: int
    earlier_attempts: int = 0
    recorded: bool = True  # False for a call that only computes an argument of the step.

    @property
    def step_key(self) -> str:
        text = f"{self.run} {self.seed} {self.repeat} {self.fingerprint.hex()} {self.name}"
        return blake2b(text.encode(), digest_size=16).hexdigest()
