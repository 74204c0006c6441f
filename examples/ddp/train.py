"""Tell two spirals apart, with PyTorch's DistributedDataParallel and a process for each GPU.

ferry run --on gpu4,gpu6 --nodes 2 --gpus 2 --retries 2 train.py
"""

import argparse
import os

import torch
from torch import distributed, nn

POINTS, BATCH = 4096, 64


def spirals():
    random = torch.Generator().manual_seed(0)
    labels = torch.randint(2, (POINTS,), generator=random)
    angles = 0.5 + 5.5 * torch.rand(POINTS, generator=random)
    turned = angles + torch.pi * labels
    return angles[:, None] / 3 * torch.stack([turned.cos(), turned.sin()], dim=1), labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    epochs = parser.parse_args().epochs

    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
    distributed.init_process_group("nccl" if has_gpu else "gloo")
    layers = [nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer, done = torch.optim.Adam(model.parameters(), 0.01), 0
    if os.path.exists("checkpoint.pt"):  # where a retry picks up, on every worker
        weights, moments, done = torch.load("checkpoint.pt", map_location=device)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    points, labels = (tensor.to(device) for tensor in spirals())
    sampler = torch.utils.data.DistributedSampler(range(POINTS))
    for epoch in range(done, epochs):
        sampler.set_epoch(epoch)
        for batch in torch.tensor(list(sampler)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(points[batch]), labels[batch]).backward()
            optimizer.step()
        if distributed.get_rank() == 0:
            torch.save([model.state_dict(), optimizer.state_dict(), epoch + 1], "checkpoint.new")
            os.replace("checkpoint.new", "checkpoint.pt")

    accuracy = (model.module(points).argmax(dim=1) == labels).float().mean()
    print(f"rank {distributed.get_rank()} of {distributed.get_world_size()}: {accuracy:.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
