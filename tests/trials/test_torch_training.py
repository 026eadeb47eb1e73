import importlib.util
import os
import re
from pathlib import Path

import pytest
from support import is_alive, until

from actorflow import train
from actorflow.train.torch import TorchTrainer


@pytest.fixture(autouse=True)
def needs_torch():
    if not importlib.util.find_spec("torch"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PyTorch is not installed")


def test_the_example_reaches_the_same_weights_after_a_worker_is_killed(project):
    output = project.python(Path(__file__).parents[2] / "examples/train_digits.py", timeout=280).stdout
    assert "Same weights as without the kill: True" in output
    assert float(re.search(r"held-out digits: (\S+)", output)[1]) > 0.9
    assert re.search(r"starts again: rank 1 failed: WorkerCrashedError.*SIGKILL", output)
    assert re.search(r"goes on from \S+checkpoint_000005", output)
    assert output.count("batches=15\n") == 24  # Each worker got half of the 1,500 digits, and no epoch ran twice.


def test_an_error_ends_a_group_whose_peer_waits_in_a_collective(node):
    def loop():
        import psutil
        import torch

        sockets = psutil.Process().net_connections()
        torch.distributed.all_gather_object(everyone := [None] * 2, (os.getpid(), {s.laddr.ip for s in sockets}))
        weighted = torch.utils.data.DataLoader(range(4), sampler=torch.utils.data.WeightedRandomSampler([1] * 4, 4))
        try:
            train.torch.prepare_data_loader(weighted)
        except ValueError as error:
            if train.get_context().get_world_rank() == 1:
                raise RuntimeError(everyone) from error
        torch.distributed.barrier()

    trainer = TorchTrainer(loop, scaling_config=train.ScalingConfig(num_workers=2), run_config=train.RunConfig("ddp"))
    with pytest.raises(train.TrainingFailedError) as caught:
        trainer.fit()
    run = train.get_run("ddp")
    assert (run.run_status, run.failed_rank) == ("ERRORED", 1)
    assert set(re.findall(r'File "(.*)"', run.run_error)) == {__file__}
    assert "raise RuntimeError(everyone) from error" in run.run_error
    assert "has a sampler of its own" in run.run_error
    for pid, addresses in caught.value.__cause__.args[0]:
        assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
        until(lambda pid=pid: not is_alive(pid))
