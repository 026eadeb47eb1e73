import os

SEED = int(os.environ.get("SEED", 1))
_ROLES = {
    "actorflow-janitor": "janitor",
    "actorflow._managed_node": "context",
    "actorflow._execution.worker_main": "worker",
    "actorflow._manager.main": "manager",
    "start --block": "manager",
    ".py script": "script",
    ".py witness": "witness",
}


def role_of(process):
    command = " ".join(process.cmdline())
    role = next((role for sign, role in _ROLES.items() if sign in command), "app")
    is_forked = role == "context" and (parent := process.parent()) and parent.cmdline() == process.cmdline()
    return "worker" if is_forked else role
