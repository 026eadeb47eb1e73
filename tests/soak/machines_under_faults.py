"""Three machines, made of namespaces, on one PostgreSQL server. Run as root in a network namespace of its own."""

import asyncio
import collections
import itertools
import json
import os
import random
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from databases import Postgres
from runs_support import live
from soaked_app import chain, judge
from support import until

import actorflow as af
from actorflow import workflow
from actorflow._system.paths import user_folder
from actorflow.exceptions import ActorflowError

HUB = "10.77.0.254"
LEASE = float(os.environ["ACTORFLOW_LEASE"])


def shell(*commands, prefix=()):
    subprocess.run([*prefix, "sh", "-ec", "\n".join(commands)], check=True)


class SharedPostgres(Postgres):
    def __init__(self):
        super().__init__()
        with open(f"{self.folder}/data/pg_hba.conf", "a") as rules:
            rules.write(f"host all all {HUB}/24 trust\n")

    def _run(self, program, *arguments):
        super()._run(program, *(text.replace("-h 127.0.0.1", f"-h 127.0.0.1,{HUB}") for text in arguments))


class Machine:
    """It has its own network, host name and folder of sockets."""

    def __init__(self, number, url):
        self.name, self.address, self.url = f"machine{number}", f"10.77.0.{number}", url
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.holder.stdout.readline()
        self.enter = ["nsenter", "--target", str(self.holder.pid), "--net", "--uts", "--mount", f"--wd={os.getcwd()}"]
        shell(f"ip link add {self.name} up master hub type veth peer name eth0 netns {self.holder.pid}")
        shell(
            f"hostname {self.name}",
            f"mount -t tmpfs -o mode=700 none {user_folder()}",
            f"ip address add {self.address}/24 dev eth0; ip link set eth0 up; ip link set lo up",
            prefix=self.enter,
        )
        self.start()

    def start(self):
        options = ["--block", "--app", "soaked_app", "--num-cpus", "1", "--host", self.address, "--port", "7000"]
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
        with open(f"{self.name}.log", "a") as log:
            command = [*self.enter, sys.executable, "-m", "actorflow", "--storage", self.url, "start", *options]
            self.server = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def processes(self):
        with suppress(psutil.NoSuchProcess):
            return [root := psutil.Process(self.server.pid), *root.children(recursive=True)]
        return []

    def kill(self):
        self.server.kill()
        self.server.wait()

    def close(self):
        self.kill()
        self.holder.communicate()


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


async def inflict(fault, machine, database, seconds):
    if fault == "kill":
        machine.kill()
        await asyncio.sleep(seconds / 2)
    elif fault == "freeze":
        signal_all(frozen := machine.processes(), signal.SIGSTOP)
        await asyncio.sleep(seconds)
        signal_all(frozen, signal.SIGCONT)
    elif fault == "partition":
        shell(f"ip link set {machine.name} nomaster")  # Its packets vanish, and nobody is told.
        await asyncio.sleep(seconds)
        shell(f"ip link set {machine.name} master hub")
    else:
        await asyncio.to_thread(database.stop)
        await asyncio.sleep(seconds / 2)
        await asyncio.to_thread(database.start)


async def soak(faults, machines, database, url):
    chance, accepted, counts = random.Random(1), [], collections.Counter()

    async def keep_starting():
        for burst in itertools.count():
            for workflow_id in (f"run-{burst}-{index}" for index in range(3)):
                with suppress(ActorflowError):
                    await chain.options(workflow_id=workflow_id).start()
                    accepted.append(workflow_id)
            await asyncio.sleep(2)

    async with af.Node(storage=url, adopt=False):
        starting = asyncio.create_task(keep_starting())
        for turn in range(faults):
            await asyncio.sleep(chance.uniform(0.5, 1.5) * LEASE)
            counts[fault := ("kill", "freeze", "partition", "restart of PostgreSQL")[turn % 4]] += 1
            await inflict(fault, machines[turn % 3], database, chance.uniform(0.8, 2.5) * LEASE)
            for machine in machines:  # As a service manager would.
                if machine.server.poll() is not None:
                    machine.start()
        starting.cancel()
        results = await asyncio.gather(
            *(workflow.handle(workflow_id).result(timeout=300) for workflow_id in accepted), return_exceptions=True
        )
    return counts, dict(zip(accepted, results, strict=True))


def main():
    shell("ip link set lo up", "ip link add hub up type bridge", f"ip address add {HUB}/24 dev hub")
    with ExitStack() as stack:
        database = stack.enter_context(SharedPostgres())
        url, machines = database.new_database().replace("127.0.0.1", HUB), []
        for number in (1, 2, 3):
            machines.append(machine := Machine(number, url))
            stack.callback(machine.close)
        until(lambda: len(live("context", url=url)) == 3, 120)
        command = [sys.executable, Path(__file__).with_name("soaked_app.py"), url]
        script = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(script.kill)
        counts, results = asyncio.run(soak(int(sys.argv[1]), machines, database, url))
        Path("stop").touch()
        counts = {**counts, **judge(results, "."), **json.loads(script.communicate(timeout=600)[0])}
    Path("counts.json").write_text(json.dumps(counts))


if __name__ == "__main__":
    main()
