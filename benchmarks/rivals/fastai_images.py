"""Train the plain Lightning baseline's ResNet-18 with fastai's `fine_tune`, and print the test accuracy.

Usage: fastai_images.py DATA_DIRECTORY SEED
"""

import sys
from pathlib import Path

from fastai.vision import all as fastai
from scoring import report_test_score

if __name__ == "__main__":
    data_directory, seed = Path(sys.argv[1]), int(sys.argv[2])
    fastai.set_seed(seed)
    loaders = fastai.ImageDataLoaders.from_folder(
        data_directory / "train", valid_pct=0.1, seed=seed, item_tfms=fastai.Resize(224), bs=32
    )
    learner = fastai.vision_learner(loaders, "resnet18.a1_in1k", metrics=fastai.accuracy, path=".")
    learner.fine_tune(3)  # plus one frozen epoch, which equals the baseline's four epochs
    test_loader = loaders.test_dl(fastai.get_image_files(data_directory / "test"), with_labels=True)
    report_test_score(lambda: learner.validate(dl=test_loader)[1])
