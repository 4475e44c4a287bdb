"""Train an image classifier with tutorial-style Lightning code, and print the test accuracy.

Usage: lightning_images.py {mlp,tiny_cnn,vit,resnet} DATA_DIRECTORY SEED
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from lightning_baseline import Classifier, fit_and_test, seed_everything
from networks import build_mlp, build_tiny_cnn, build_vit
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms


class IdxImages(Dataset):
    """A dataset of gzipped IDX files that transforms one sample at a time, like torchvision's MNIST."""

    def __init__(self, data_directory: Path, prefix: str) -> None:
        images = gzip.decompress((data_directory / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((data_directory / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
        self.images = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
        self.labels = np.frombuffer(labels, np.uint8, offset=8)
        self.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.286, 0.353)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def train_from_scratch(network_name: str, data_directory: Path) -> float:
    """Return the test accuracy of the network `network_name` after training on Fashion-MNIST."""
    configurations = {"mlp": (build_mlp, 10), "tiny_cnn": (build_tiny_cnn, 10), "vit": (build_vit, 5)}
    build_network, epoch_count = configurations[network_name]
    train_loader = DataLoader(IdxImages(data_directory, "train"), 128, shuffle=True)
    test_loader = DataLoader(IdxImages(data_directory, "t10k"), 128)
    return fit_and_test(Classifier(build_network(), 10), train_loader, test_loader, epoch_count)


def finetune_resnet(data_directory: Path) -> float:
    """Return the test accuracy of a pretrained ResNet-18 after fine-tuning all its layers."""
    import timm

    def load_split(split_name: str, *image_transforms: nn.Module) -> datasets.ImageFolder:
        normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        pipeline = transforms.Compose([*image_transforms, transforms.ToTensor(), normalize])
        return datasets.ImageFolder(data_directory / split_name, pipeline)

    train_dataset = load_split("train", transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip())
    test_dataset = load_split("test", transforms.Resize(256), transforms.CenterCrop(224))
    class_count = len(train_dataset.classes)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=class_count)
    model = Classifier(network, class_count, lr=3e-4)
    return fit_and_test(model, DataLoader(train_dataset, 32, shuffle=True), DataLoader(test_dataset, 32), 4)


if __name__ == "__main__":
    network_name, data_directory, seed = sys.argv[1:]
    seed_everything(int(seed))
    if network_name == "resnet":
        score = finetune_resnet(Path(data_directory))
    else:
        score = train_from_scratch(network_name, Path(data_directory))
    print(f"score={score}")
