"""A code context: all that decides what a piece of user code means and how it runs."""

from __future__ import annotations

import dataclasses
import functools
import os
import pickle
import sys
from typing import Any, NamedTuple

from actorflow._model.options import RuntimeEnv
from actorflow._model.settings import Job, Settings
from actorflow._system import decimals
from actorflow._system.symlinks import Symlink, rebase

# A new process gets its settings here and not on its command line, where other users could read a password.
_LAUNCH = "ACTORFLOW_LAUNCH"
_PATH_VARIABLES = ("PATH", "PWD", "PYTHONPATH", "VIRTUAL_ENV")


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
    symlinks: tuple[Symlink, ...] = ()  # Those that led to its paths, as they pointed then.

    @classmethod
    def here(cls, settings: Settings) -> Context:
        # Scripts share a context unless they joined a cluster, where the job's id scopes the names of its actors.
        job = settings.job if settings.joined else dataclasses.replace(settings.job, id="")
        sizes = (None, None, ()) if settings.joined else (settings.num_cpus, settings.num_gpus, settings.resources)
        places = sys.executable, os.getcwd(), tuple(map(os.path.abspath, sys.path))
        return cls(*places, _environment(), job, *sizes, decimal=decimals.settings, symlinks=settings.symlinks)

    def latest(self) -> Context:
        """The same context in the release that its symlinks point to now."""
        links = tuple(link.now() for link in self.symlinks)
        moved = {old.target: new.target for old, new in zip(self.symlinks, links, strict=True) if old != new}
        return self._rebased(moved)._replace(symlinks=links) if moved else self

    def _rebased(self, folders: dict[str, str]) -> Context:
        move = functools.partial(rebase, folders=folders)
        if env := self.job.runtime_env:
            env = RuntimeEnv(env.env_vars, env.working_dir and move(env.working_dir), tuple(map(move, env.py_modules)))
        variables = tuple(
            (name, os.pathsep.join(map(move, value.split(os.pathsep))) if name in _PATH_VARIABLES else value)
            for name, value in self.environment
        )
        return self._replace(
            python=move(self.python),
            folder=move(self.folder),
            path=tuple(map(move, self.path)),
            environment=variables,
            job=dataclasses.replace(self.job, runtime_env=env),
        )

    def sent(self, local: bool) -> Context:
        """The variables never leave the machine."""
        return self if local else self._replace(environment=())

    def received(self, local: bool) -> Context:
        return self if local else self.revived(self.storable())._replace(job=self.job)

    def storable(self) -> dict[str, Any]:
        """All but the variables, which may be secrets. Its paths go through the symlinks, so they outlast a release."""
        own = self._rebased({link.target: link.path for link in self.symlinks}) if self.symlinks else self
        env = own.job.runtime_env
        return {
            "python": own.python,
            "folder": own.folder,
            "path": own.path,
            "job": [own.job.namespace, own.job.max_retries, env and [env.working_dir, env.py_modules]],
            "sizes": [own.num_cpus, own.num_gpus, own.resources],
            "decimal": own.decimal,
            "symlinks": own.symlinks,
        }

    @classmethod
    def revived(cls, stored: dict[str, Any]) -> Context:
        """A stored context in the present release, with this process's variables."""
        namespace, max_retries, env = stored["job"]
        job = Job("", namespace, max_retries, env and RuntimeEnv((), env[0], tuple(env[1])))
        cpus, gpus, resources = stored["sizes"]
        links = tuple(Symlink(*link).now() for link in stored.get("symlinks", ()))
        context = cls(stored["python"], stored["folder"], tuple(stored["path"]), (), job, cpus, gpus)
        context = context._rebased(dict(links))._replace(
            environment=_environment(),
            resources=tuple(map(tuple, resources)),
            decimal=stored.get("decimal"),
            symlinks=links,
        )
        return context._with_what_exists()

    def _with_what_exists(self) -> Context:
        """With this process's interpreter and folder where its own are gone."""
        python, folder, path = self.python, self.folder, self.path
        releases = tuple(link.target + os.sep for link in self.symlinks)
        # A release whose virtual environment has another version of Python has its packages elsewhere.
        packages = [entry for entry in path if entry.startswith(releases) and entry.endswith("site-packages")]
        if not all(map(os.path.exists, (python, *packages))):
            python, path = sys.executable, (*path[:1], *map(os.path.abspath, sys.path))
        if not os.path.isdir(folder):
            folder = os.getcwd()
            path = (*path, folder)
        return self._replace(python=python, folder=folder, path=path)


def _environment() -> tuple[tuple[str, str], ...]:
    return tuple(sorted(os.environ.items()))


def launch_variables(*values: Any) -> dict[str, str]:
    return {_LAUNCH: pickle.dumps(values).hex()}


def launched_with() -> Any:
    return pickle.loads(bytes.fromhex(os.environ.pop(_LAUNCH)))
