"""Two workers learn scikit-learn's digits with PyTorch. One is killed halfway, and the weights come out the same.

pip install torch scikit-learn
python examples/train_digits.py
"""

import os
import signal
import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import actorflow as af
from actorflow import train
from actorflow.train.torch import TorchTrainer, prepare_data_loader, prepare_model

EPOCHS, HELD_OUT = 12, 297


def load(checkpoint):
    with checkpoint.as_directory() as folder:
        return torch.load(Path(folder, "state.pt"))


def train_loop(config):
    torch.manual_seed(0)
    images, labels = torch.tensor(config["images"], dtype=torch.float32) / 16, torch.tensor(config["labels"])
    network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    first, rank = 0, train.get_context().get_world_rank()
    if checkpoint := train.get_checkpoint():
        state = load(checkpoint)
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["epoch"] + 1

    model = prepare_model(network)
    loader = prepare_data_loader(DataLoader(TensorDataset(images[HELD_OUT:], labels[HELD_OUT:]), 50, shuffle=True))
    for epoch in range(first, EPOCHS):
        loader.sampler.set_epoch(epoch)
        for batch, wanted in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(batch), wanted)
            loss.backward()
            optimizer.step()
            if epoch == config["kill_in_epoch"] and rank == 1 and not checkpoint:
                os.kill(os.getpid(), signal.SIGKILL)

        with torch.no_grad():
            accuracy = (network(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean()
        with tempfile.TemporaryDirectory() as folder:
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save(state, Path(folder, "state.pt"))
            checkpoint_now = train.Checkpoint.from_directory(folder) if rank == 0 else None
            train.report({"loss": loss, "accuracy": accuracy, "batches": len(loader)}, checkpoint=checkpoint_now)


def fit(digits, kill_in_epoch=None):
    return TorchTrainer(
        train_loop,
        train_loop_config={"images": digits.data, "labels": digits.target, "kill_in_epoch": kill_in_epoch},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            failure_config=train.FailureConfig(max_failures=1),
            checkpoint_config=train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()


if __name__ == "__main__":
    from sklearn.datasets import load_digits

    af.init(num_cpus=2)
    calm, disturbed = fit(load_digits()), fit(load_digits(), kill_in_epoch=EPOCHS // 2)
    weights = [load(result.checkpoint)["network"].values() for result in (calm, disturbed)]
    print(f"Accuracy on held-out digits: {disturbed.metrics['accuracy']:.3f}")
    print(f"Same weights as without the kill: {all(map(torch.equal, *weights))}")
