"""Arrays, Hugging Face datasets and torch datasets as the data of `fit`, `test` and `predict`."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_review_rows
from PIL import Image
from torch.utils.data import ChainDataset, Subset, TensorDataset

import zoo
from zoo.config.data_keywords import normalize_data_keywords
from zoo.data import ImageFolderDataModule, TextDataModule

SETTINGS = {"trainer.max_epochs": 1, "trainer.logger": False}


def make_arrays(row_count=80):
    inputs = np.random.default_rng(0).normal(size=(row_count, 3))
    return inputs, inputs[:, 0] - inputs[:, 1]


def test_arrays_train_the_same_model_as_their_frame():
    inputs, targets = make_arrays()
    frame = pd.DataFrame(inputs, columns=["x0", "x1", "x2"])
    expected = zoo.fit("tabular", train=frame.assign(y=targets), target="y", settings=SETTINGS, quiet=True)
    run = zoo.fit(train=(inputs, targets), settings=SETTINGS, quiet=True)
    assert run.scores == expected.scores

    model = zoo.load(run.ckpt_path)
    rows = expected.predict(frame)
    assert model.predict(inputs) == model.predict(inputs.tolist()) == rows
    assert run.predict(TensorDataset(torch.tensor(inputs), torch.tensor(targets))) == rows
    with pytest.raises(zoo.ZooError, match="has 4 columns, but the model was trained on 3"):
        model.predict(inputs[:, [0, 0, 1, 2]])
    errors = [row["prediction"] for row in rows] - targets
    assert zoo.test(run.ckpt_path, test=(inputs, targets), quiet=True)["mae"] == pytest.approx(abs(errors).mean())


def test_the_items_of_a_tuple_get_column_names():
    inputs, targets = make_arrays(4)
    frame = pd.DataFrame(inputs, columns=["a", "b", "c"], index=[9, 3, 5, 1])
    data = normalize_data_keywords({"train": (frame, pd.Series(targets, name="price")), "sample_weight": [1, 2, 3, 4]})
    assert (data["target"], data["sample_weight"]) == ("price", "sample_weight")
    assert list(data["train"]) == ["a", "b", "c", "price", "sample_weight"]
    assert normalize_data_keywords({"train": inputs, "target": inputs[:, :2]})["target"] == ["y0", "y1"]
    assert normalize_data_keywords({"train": (inputs, inputs > 0)})["target"] == "label"
    assert normalize_data_keywords({"train": (["good film", "bad film"], [1, 0])})["text"] == "text"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": (np.zeros((4, 2)), [0, 1])}, "4 samples, but 'y' has 2"),
        ({"train": (np.zeros((4, 2)),)}, "must be .inputs, targets."),
        ({"train": (np.zeros(4), np.zeros(4))}, "Pass a 2-D array"),
        ({"train": ([[1, 2], [3]], [0, 1])}, "equal lengths"),
        ({"train": ({"y": [1, 2]}, [0, 1])}, "also the name of the targets"),
        ({"train": (np.zeros((2, 2)), [0, 1]), "sample_weight": [1]}, "'sample_weight' has 1"),
        ({"train": ChainDataset([])}, "map-style"),
    ],
)
def test_invalid_arrays_are_refused(data, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.fit(**data, quiet=True)


def test_a_torch_dataset_of_channels_first_images_selects_an_image_recipe():
    labels = torch.arange(60) % 12  # more integers than a table's target would have as classes
    images = torch.rand(60, 3, 8, 10, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(images, labels)
    run = zoo.fit(train=Subset(dataset, range(48)), settings=SETTINGS, quiet=True)
    model = zoo.load(run.ckpt_path)
    assert (model.name, model.data_spec.inputs.shape, model.data_spec.target.output_size) == ("TinyCNN", (8, 10, 3), 12)
    rows = model.predict(dataset)
    assert rows == model.predict(images.permute(0, 2, 3, 1).numpy())
    accuracy = np.mean([row["prediction"] for row in rows] == labels.numpy())
    assert run.test(dataset)["accuracy"] == pytest.approx(accuracy)


def test_a_hugging_face_dataset_keeps_its_class_names_and_row_selection():
    datasets = pytest.importorskip("datasets")
    names = ["odd", "good", "bad"]
    rows = [row | {"label": names.index(row["label"])} for row in make_review_rows(60)]
    rows[0]["label"] = -1  # unlabeled
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
    dataset = datasets.Dataset.from_list(rows, features).select(range(50)).shuffle(seed=0)
    data = TextDataModule(train=dataset, text="text", target="label")
    data.setup("fit")
    train, labeled = data.raw_datasets["train"], [row for row in dataset if row["label"] >= 0]
    assert train.table.get_strings("text") == [row["text"] for row in labeled]
    assert train.targets.tolist() == [names[row["label"]] for row in labeled]

    run = zoo.fit(train=dataset, target="label", settings=SETTINGS, quiet=True)
    assert run.predict(dataset) == run.predict(list(dataset["text"]))
    with pytest.raises(zoo.ZooError, match="one of its splits: 'train'"):
        zoo.fit(train=datasets.DatasetDict(train=dataset), target="label")


def test_a_hugging_face_image_column_is_decoded():
    datasets = pytest.importorskip("datasets")
    pixels = np.random.default_rng(0).integers(256, size=(20, 8, 8, 3), dtype=np.uint8)
    features = datasets.Features(photo=datasets.Image(), tags=datasets.List(datasets.ClassLabel(names=["a", "b"])))
    columns = {"photo": list(map(Image.fromarray, pixels)), "tags": [[0], [0, 1]] * 10}
    data = ImageFolderDataModule(train=datasets.Dataset.from_dict(columns, features), image="photo", target="tags")
    data.setup("fit")
    assert data.data_spec.target.names == ["a", "b"]
    assert np.array_equal(data.datasets["train"].inputs["pixels"][np.arange(20)], pixels)
