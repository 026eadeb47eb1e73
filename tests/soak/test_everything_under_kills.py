"""Workflows, durable actors, tasks and a deployment on one store, while processes of every kind are killed at random.

A manager, an embedded app and a script do the work, and are started again as a service manager would. Two witnesses,
a script and an app that is only a client, are never killed, so a call that hangs has time to show.
SOAK_KILLS is the number of kills on each database, and SEED chooses them.
"""

import asyncio
import itertools
import json
import os
import random
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from databases import free_port
from mixed_app import HANG_TIMEOUT, JARS, Jar
from soak_support import SEED, role_of
from soaked_app import judge
from support import eventually, started_processes, until
from transfers import check_books, ledger

import actorflow as af
from actorflow import workflow
from actorflow._system.paths import user_folder

KILLS = int(os.environ.get("SOAK_KILLS", 500))
HERE = Path(__file__).parent
# Those that take long to come back are chosen less often.
WEIGHTS = {"worker": 50, "replica": 20, "context": 11, "app": 9, "script": 6, "manager": 4}


class Stage:
    def __init__(self, project):
        self.project, self.port, self.serials = project, free_port(), itertools.count(1)
        self.processes, self.node_ids, self.counts = {}, set(), Counter()

    def start(self, role, **options):
        command = HERE / "mixed_app.py", role, next(self.serials), self.port
        if role == "manager":
            command = "-m", "actorflow", "start", "--block", "--app", "mixed_app", "--num-cpus", 2
        with open(self.project.path / f"{role}.log", "a") as log:
            self.processes[role] = self.project.start(*command, **{"stdout": log, "stderr": log} | options)
        return self.processes[role]

    def start_the_dead(self):
        for role, process in list(self.processes.items()):
            if process.poll() is not None:
                if process.returncode != -signal.SIGKILL:  # `start --app` fails if its app dies before it is ready.
                    assert "could not start: its process was killed" in self.project.lines(f"{role}.log")[-1]
                    self.counts["starts of a manager that a kill undid"] += 1
                self.start(role)

    def survey(self):
        found = defaultdict(list)
        for process in started_processes():
            with suppress(psutil.Error):
                if (role := role_of(process)) == "janitor":
                    self.node_ids.add(Path(process.cmdline()[-1]).name)
                elif role == "worker" and (self.project.path / f"replica-{process.pid}").exists():
                    role = "replica"
                # A child that has not yet begun its own program looks like its parent.
                if role not in ("app", "script") or process.pid == self.processes[role].pid:
                    found[role].append(process)
        return found

    async def kill_one(self, chance):
        (role,) = chance.choices(list(WEIGHTS), list(WEIGHTS.values()))
        with suppress(psutil.NoSuchProcess, IndexError):
            chance.choice(self.survey()[role]).kill()
            self.counts[f"kills: {role}"] += 1
            self.counts["kills"] += 1

    async def some_progress(self):
        """The pace follows the machine's: kills that came faster than restarts would only ever hit imports."""
        effects = self.project.path / "effects"
        size, deadline = effects.stat().st_size, time.monotonic() + HANG_TIMEOUT
        while effects.stat().st_size == size:
            assert time.monotonic() < deadline, "no step has begun since the last kill"
            self.start_the_dead()
            await asyncio.sleep(0.05)

    async def keep_resuming(self):
        """A run that chance has killed five times in a row looks just like one that kills its process."""
        while True:
            for info in await workflow.find(status="BLOCKED", limit=None):
                assert "died" in str(info.error), info
                with suppress(af.exceptions.NodeDiedError, af.exceptions.WorkflowConflictError):
                    await workflow.handle(info.id).resume()
                    self.counts["blocked by chance deaths, and resumed"] += 1
            await asyncio.sleep(2)

    def notes(self):
        found = defaultdict(list)
        for kind, *fields in map(json.loads, self.project.lines("calls")):
            found[kind].append(fields)
        return found


async def result_of(number):
    """None if it was never stored. The approval is sent again, in case its client was killed first."""
    run = workflow.handle(f"errand-{number}")
    try:
        with suppress(af.exceptions.WorkflowConflictError):
            await run.send("approval", "late", key="approval")
        await eventually(lambda: has_ended(run), HANG_TIMEOUT)
    except workflow.WorkflowNotFoundError:
        return None
    return await run.result()


async def has_ended(run):
    return await run.status() in ("SUCCESSFUL", "FAILED", "CANCELED")


async def check_runs(notes, folder):
    orders = {order[0]: order for order in notes["run asked"]}
    results = {number: result for number in orders if (result := await result_of(number))}
    assert {number for (number,) in notes["run accepted"]} <= results.keys()
    assert {results[number][2] for (number,) in notes["message accepted"]} == {"in time"}
    assert set(Counter(number for (number,) in notes["once"]).values()) == {1}
    counts = judge({f"errand-{number}": tokens for number, (tokens, _, _) in results.items()}, folder)
    assert counts["recorded steps repeated"] == counts["writes of replaced owners"] == 0
    del counts["steps on another machine"]
    counts.update(await check_books([orders[number] for number in results], [result[1] for result in results.values()]))
    return {**counts, "accepted messages": len(notes["message accepted"])}


async def check_jars(notes):
    coins = sum([await Jar.get(key).read.remote() for key in range(JARS)], Counter())
    asked, accepted = ({number for (number,) in notes[kind]} for kind in ("coin asked", "coin accepted"))
    assert accepted <= coins.keys() <= asked
    assert set(coins.values()) == {1}
    return {"accepted durable calls": len(accepted)}


@pytest.mark.timeout(600 + 10 * KILLS)
async def test_nothing_is_lost_repeated_or_left_behind(storage, project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(HERE), str(HERE.parent)]))
    stage, chance = Stage(project), random.Random(f"{SEED} {storage.startswith('postgres')}")
    print(f"SEED={SEED}, logs in {project.path}")
    stage.start("manager")
    async with af.Node(adopt=False), asyncio.TaskGroup() as group:
        await ledger(True)
        assert await asyncio.to_thread(stage.start("witness", stdout=-1).stdout.readline) == "deployed\n"
        for role in ("witness-app", "app", "script"):
            stage.start(role)
        await eventually((project.path / "effects").exists, HANG_TIMEOUT)
        resuming = group.create_task(stage.keep_resuming())

        while stage.counts["kills"] < KILLS:
            await stage.some_progress()
            await asyncio.sleep(chance.uniform(0, 0.4))
            await stage.kill_one(chance)
        await stage.some_progress()
        await asyncio.sleep(1)
        stage.start_the_dead()

        (project.path / "stop").touch()
        for role in ("witness", "witness-app", "script"):
            assert await asyncio.to_thread(stage.processes[role].wait, 2 * HANG_TIMEOUT) == 0
        notes, counts = stage.notes(), dict(sorted(stage.counts.items()))
        counts |= Counter(f"{kind} returned" for (kind,) in notes["returned"])
        counts |= Counter(sorted(f"{kind} raised {error}" for kind, error, _ in notes["raised"]))
        print(json.dumps(counts | {"redeployed": len(notes["redeployed"])}, indent=1))
        print(json.dumps(await check_runs(notes, project.path) | await check_jars(notes), indent=1))
        assert (notes["hung"], notes["wrong"]) == ([], [])
        resuming.cancel()
        print(stage.counts["blocked by chance deaths, and resumed"], "blocked by chance deaths in all, and resumed")

        await asyncio.to_thread(project.cli, "serve", "shutdown")
        assert {info.status for info in await workflow.find(limit=None)} == {"SUCCESSFUL"}

    stage.survey()
    (project.path / "leave").touch()
    assert stage.processes["app"].wait(60) == 0
    project.cli("stop")
    until(lambda: not started_processes())
    assert not os.listdir(os.environ["ACTORFLOW_TEMP_DIR"])
    assert not [name for name in os.listdir(user_folder()) if name.partition(".")[0] in stage.node_ids]
