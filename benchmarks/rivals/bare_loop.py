"""Train the plain Lightning baseline's MLP in a bare PyTorch loop, and print the samples per second.

Usage: bare_loop.py DATA_DIRECTORY SEED
"""

import sys
import time
from pathlib import Path

import networks
import torch
from lightning_images import IdxImages
from torch.utils.data import DataLoader, TensorDataset

EPOCH_COUNT = 4

if __name__ == "__main__":
    torch.manual_seed(int(sys.argv[2]))
    idx_dataset = IdxImages(Path(sys.argv[1]), "train")
    network = networks.build_mlp()
    dataset = TensorDataset(torch.tensor(idx_dataset.images) / 255, torch.tensor(idx_dataset.labels).long())
    optimizer = torch.optim.AdamW(network.parameters())
    start_time = time.perf_counter()
    for _ in range(EPOCH_COUNT):
        for images, labels in DataLoader(dataset, 128, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
    print(f"throughput={EPOCH_COUNT * len(dataset) / (time.perf_counter() - start_time)}")
