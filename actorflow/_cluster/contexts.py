"""A code context: all that decides what a piece of user code means and how it runs."""

from __future__ import annotations

import dataclasses
import os
import pickle
import sys
from typing import Any, NamedTuple

from actorflow._core import decimals
from actorflow._core.node import Settings
from actorflow._core.options import RuntimeEnv
from actorflow._core.runtime import Job

# A new process gets its settings here and not on its command line, where other users could read a password.
_LAUNCH = "ACTORFLOW_LAUNCH"


class Context(NamedTuple):
    python: str
    folder: str
    path: tuple[str, ...]
    environment: tuple[tuple[str, str], ...]
    job: Job
    # What the script's own node has. A manager that was started on purpose goes by its own.
    num_cpus: float | None = None
    num_gpus: float | None = None
    resources: tuple[tuple[str, float], ...] = ()
    app: str | None = None  # A module to import, whose workflows and durable actors it takes up.
    decimal: str | None = None

    @classmethod
    def here(cls, settings: Settings) -> Context:
        # Scripts share a context unless they joined a cluster, where the job's id scopes the names of its actors.
        job = settings.job if settings.joined else dataclasses.replace(settings.job, id="")
        sizes = (None, None, ()) if settings.joined else (settings.num_cpus, settings.num_gpus, settings.resources)
        path = tuple(map(os.path.abspath, sys.path))
        return cls(
            sys.executable, os.getcwd(), path, tuple(sorted(os.environ.items())), job, *sizes, decimal=decimals.settings
        )

    def sent(self, local: bool) -> Context:
        """The variables never leave the machine."""
        return self if local else self._replace(environment=())

    def received(self, local: bool) -> Context:
        return self if local else self.revived(self.storable())._replace(job=self.job)

    def storable(self) -> dict[str, Any]:
        """All but the variables, which may be secrets."""
        env = self.job.runtime_env
        job = [self.job.namespace, self.job.max_retries, env and [env.working_dir, env.py_modules]]
        places = {"python": self.python, "folder": self.folder, "path": self.path}
        return places | {"job": job, "sizes": [self.num_cpus, self.num_gpus, self.resources], "decimal": self.decimal}

    @classmethod
    def revived(cls, stored: dict[str, Any]) -> Context:
        """A stored context with this process's variables, and its interpreter and folders where those are gone."""
        namespace, max_retries, env = stored["job"]
        job = Job("", namespace, max_retries, env and RuntimeEnv((), env[0], tuple(env[1])))
        python, path = stored["python"], tuple(stored["path"])
        if not os.path.exists(python):
            python, path = sys.executable, (*path[:1], *map(os.path.abspath, sys.path))
        folder = stored["folder"]
        if not os.path.isdir(folder):
            folder = os.getcwd()
            path = (*path, folder)
        cpus, gpus, resources = stored["sizes"]
        variables, sizes = tuple(sorted(os.environ.items())), (cpus, gpus, tuple(map(tuple, resources)))
        return cls(python, folder, path, variables, job, *sizes, decimal=stored.get("decimal"))


def launch_variables(*values: Any) -> dict[str, str]:
    return {_LAUNCH: pickle.dumps(values).hex()}


def launched_with() -> Any:
    return pickle.loads(bytes.fromhex(os.environ.pop(_LAUNCH)))
