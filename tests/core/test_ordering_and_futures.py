import cmath
import math

from support import until

import actorflow as af
from actorflow._format.fingerprint import fingerprint


@af.remote
class Log:
    def __init__(self):
        self.entries = []

    def hold(self, path):
        path.with_suffix(".held").touch()
        until(path.exists)

    def add(self, entry):
        self.entries.append(entry)
        return self.entries


@af.remote
def through_a_future(depth):
    return depth and 1 + through_a_future.remote(depth - 1).future().result()


def test_a_methods_priority_goes_before_the_order_sent(node, tmp_path):
    log, gate = Log.remote(), tmp_path / "gate"
    log.hold.remote(gate)
    until(gate.with_suffix(".held").exists)
    for entry, priority in (("b", 0), ("e", -1), ("c", 0), ("a", 5), ("d", 0)):
        log.add.options(priority=priority).remote(entry)
    last = log.add.options(priority=-9).remote("f")
    af.nodes()  # Answered after the node has taken in the calls.
    gate.touch()
    assert af.get(last) == list("abcdef")


def test_a_task_lends_its_cpu_while_it_waits_on_a_future():
    af.init(num_cpus=1)
    assert af.get(through_a_future.remote(2), timeout=60) == 2


def test_functions_of_one_name_in_two_libraries_are_told_apart():
    assert fingerprint(math.sqrt) != fingerprint(cmath.sqrt)
