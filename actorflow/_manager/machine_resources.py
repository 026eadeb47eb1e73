"""What a manager, or a node without one, hands out, and the locks that keep two of them off one GPU."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import BinaryIO

from actorflow._model.settings import Sizes
from actorflow._scheduling.resources import CPU, UNIT, Amounts, Gpu
from actorflow._system import machine
from actorflow._system.locks import try_lock
from actorflow._system.paths import user_folder


def amounts_of(sizes: Sizes) -> Amounts:
    """What a user asked for, and for the rest what the machine has."""
    cpus = machine.count_cpus() if sizes.num_cpus is None else sizes.num_cpus
    gpus = machine.find_gpus(sizes.num_gpus) if sizes.gpus is None else sizes.gpus
    amounts: Amounts = {CPU: round(cpus * UNIT)}
    amounts |= {Gpu(name, machine.device_of(name)): UNIT for name in gpus}
    amounts |= {name: round(amount * UNIT) for name, amount in (("memory", machine.count_memory()), *sizes.resources)}
    return amounts


def _try_lock(gpu: Gpu) -> BinaryIO | None:
    return try_lock(os.path.join(user_folder("gpus"), gpu.device.encode().hex()))


class GpuLocks:
    """A lock file for each GPU that is in use, which all of this user's programs on the machine respect."""

    def __init__(self) -> None:
        self._held: dict[Gpu, BinaryIO] = {}
        self._refused: set[Gpu] = set()

    def take(self, gpu: Gpu) -> bool:
        if gpu not in self._held:
            if file := _try_lock(gpu):
                self._held[gpu] = file
                self._refused.discard(gpu)
            else:
                self._refused.add(gpu)
        return gpu in self._held

    def held_elsewhere(self) -> Amounts:
        """Those that could not be taken, and still cannot."""
        for gpu in list(self._refused):
            if file := _try_lock(gpu):
                file.close()
                self._refused.discard(gpu)
        return dict.fromkeys(self._refused, UNIT)

    def keep_only(self, gpus: Iterable[Gpu]) -> None:
        for gpu in self._held.keys() - set(gpus):
            self._held.pop(gpu).close()
