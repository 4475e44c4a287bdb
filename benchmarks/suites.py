"""The benchmark cases: each recipe with its datasets and competitors."""

from dataclasses import dataclass
from pathlib import Path

from harness import ZOO_COMMAND, build_script_command


@dataclass(frozen=True)
class Competitor:
    """A script in rivals/ that trains and scores a model without zoo."""

    name: str
    invocation: str  # the script's file name and its leading arguments
    required_package: str = "lightning"  # the competitor is skipped unless this is installed

    def build_command(self, data_directory: Path, seed: int, python: str) -> list[str]:
        file_name, *arguments = self.invocation.split()
        return build_script_command(f"rivals/{file_name}", *arguments, data_directory, seed, python=python)


@dataclass(frozen=True)
class Case:
    """A recipe on one dataset, and the competitors that it is compared with."""

    recipe: str
    directory: str  # relative to --data
    data_flags: str  # {} is a placeholder for the dataset's directory
    competitors: tuple[Competitor, ...]
    metric: str = "accuracy"
    name_suffix: str = ""  # distinguishes datasets that have the same directory

    @property
    def dataset_name(self) -> str:
        return Path(self.directory).name + self.name_suffix

    def build_command(self, data_directory: Path, extra_flags: str = "", subcommand: str = "fit") -> list[str]:
        flags = [flag.format(data_directory) for flag in self.data_flags.split()]
        return [*ZOO_COMMAND, subcommand, "--config", self.recipe, *flags, *extra_flags.split()]


IDX_FLAGS = "--data.root {}"
IMAGE_FLAGS = "--data.train {}/train --data.test {}/test"
CSV_FLAGS = "--data.train {}/train.csv --data.test {}/test.csv"
PARALLEL_TEXT_FLAGS = "--data.train {}/train --data.val {}/val --data.test {}/test2016"
BACKBONES = {"resnet": "resnet50.a1_in1k", "vit_finetune": "vit_small_patch14_dinov2.lvd142m"}
CLASSIFICATION_TABLES = ("attrition", "caravan", "cells", "churn", "credit", "hpc")
REGRESSION_TABLES = ("concrete", "deliveries", "diamonds", "hotels", "saratoga")


def create_lightning_competitor(modality: str, network_name: str) -> Competitor:
    return Competitor("plain Lightning", f"lightning_{modality}.py {network_name}")


def create_table_competitors(library_names: str, target: str, metric: str) -> tuple[Competitor, ...]:
    """Return a competitor for each of the space-separated `library_names`."""
    return tuple(
        Competitor(
            name, f"tables.py {name.lower()} {target} {metric}", "pytabkit" if name == "RealMLP" else name.lower()
        )
        for name in library_names.split()
    )


def create_table_case(directory: str, target: str, metric: str, library_names: str) -> Case:
    competitors = create_table_competitors(library_names, target, metric)
    return Case("tabular", directory, f"{CSV_FLAGS} --data.target {target}", competitors, metric)


def create_text_case(recipe: str, directory: str, train_stem: str = "train") -> Case:
    """Return a text classification case whose training file is `train_stem` plus ".csv"."""
    competitors = [Competitor("TF-IDF, SVM", f"tf_idf.py {train_stem}", "sklearn")]
    if recipe == "text_finetune":
        competitors.append(Competitor("frozen MiniLM", f"frozen_minilm.py {train_stem}", "sentence_transformers"))
        if directory == "product_reviews":
            competitors.append(Competitor("Trainer, DistilBERT", "distilbert_trainer.py train", "accelerate"))
    elif directory == "ag_news" and train_stem == "train":
        competitors.append(create_lightning_competitor("text", "bilstm"))
    flags = CSV_FLAGS.replace("train.csv", f"{train_stem}.csv") + " --data.target label --data.text text"
    return Case(recipe, directory, flags, tuple(competitors), name_suffix=train_stem.removeprefix("train"))


def create_image_case(recipe: str, directory: str) -> Case:
    competitors = [Competitor("linear probe", f"linear_probe.py {BACKBONES[recipe]}", "sklearn")]
    if directory == "flowers":
        competitors.append(create_lightning_competitor("images", "resnet"))
        competitors.append(Competitor("fastai", "fastai_images.py", "fastai"))
    return Case(recipe, directory, IMAGE_FLAGS, tuple(competitors))


def create_text_suite(recipe: str) -> list[Case]:
    full_size_cases = (create_text_case(recipe, directory) for directory in ("product_reviews", "trec", "ag_news"))
    return [create_text_case(recipe, "ag_news", "train_64"), *full_size_cases]


# The suites that compare test scores and training times, by their command-line name.
SCORE_SUITES = {
    **{
        recipe: [Case(recipe, "fashion-mnist", IDX_FLAGS, (create_lightning_competitor("images", recipe),))]
        for recipe in ("mlp", "tiny_cnn", "vit")
    },
    **{recipe: [create_image_case(recipe, "flowers"), create_image_case(recipe, "clothes")] for recipe in BACKBONES},
    **{recipe: create_text_suite(recipe) for recipe in ("bilstm", "text_finetune")},
    "seq2seq": [
        Case(
            "seq2seq",
            "multi30k",
            f"{PARALLEL_TEXT_FLAGS} --data.source de --data.target en",
            (create_lightning_competitor("text", "seq2seq"),),
            "bleu",
        )
    ],
    "seq2seq_finetune": [
        Case(
            "seq2seq_finetune",
            "multi30k_2000",
            f"{PARALLEL_TEXT_FLAGS} --data.source en --data.target de",
            (Competitor("Seq2SeqTrainer", "seq2seq_trainer.py", "accelerate"),),
            "bleu",
        )
    ],
    "tabular": [
        create_table_case("adult", "income", "accuracy", "CatBoost LightGBM RealMLP fastai"),
        create_table_case("housing", "median_house_value", "rmse", "CatBoost LightGBM RealMLP fastai"),
    ],
    "tables": [
        create_table_case(f"tables/{name}", "target", metric, "CatBoost AutoGluon")
        for metric, names in (("loss", CLASSIFICATION_TABLES), ("rmse", REGRESSION_TABLES))
        for name in names
    ],
    "multimodal": [
        Case(
            "multimodal",
            "clothing_reviews",
            f"{CSV_FLAGS} --data.target target --data.task regression",
            (
                Competitor("ridge", "multimodal_ridge.py Title,ReviewText", "sentence_transformers"),
                *create_table_competitors("AutoGluon", "target", "rmse"),
            ),
            "rmse",
        )
    ],
}
