"""Fit a logistic regression on the features of a frozen timm backbone, and print the test accuracy.

Usage: linear_probe.py BACKBONE DATA_DIRECTORY SEED
"""

import sys

import numpy as np
import timm
import torch
from scoring import report_test_score
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

IMAGE_SIZE = 224


@torch.inference_mode()
def extract_features(backbone: torch.nn.Module, directory: str) -> tuple[np.ndarray, list[int]]:
    """Return the features and the labels of the images in `directory`."""
    config = timm.data.resolve_model_data_config(backbone) | {"input_size": (3, IMAGE_SIZE, IMAGE_SIZE)}
    images = ImageFolder(directory, timm.data.create_transform(**config))
    features = [backbone(batch) for batch, _ in DataLoader(images, 32)]
    return torch.cat(features).numpy(), images.targets


if __name__ == "__main__":
    backbone_name, data_directory, _ = sys.argv[1:]
    size_options = {"img_size": IMAGE_SIZE} if backbone_name.startswith("vit") else {}
    backbone = timm.create_model(backbone_name, pretrained=True, num_classes=0, **size_options).eval()
    regression = LogisticRegressionCV(Cs=[0.01, 0.1, 1], cv=3, max_iter=1000)
    model = make_pipeline(StandardScaler(), regression).fit(*extract_features(backbone, f"{data_directory}/train"))
    report_test_score(lambda: model.score(*extract_features(backbone, f"{data_directory}/test")))
