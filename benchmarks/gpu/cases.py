"""The cases of the GPU benchmark: each recipe with generated data and, if it is pretrained, random weights.

Each `write_*` function writes its files to the working directory, and returns the flags that name them.
"""

import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import generate_data
import numpy as np
import torch
from PIL import Image

TEXT_FLAGS = "--data.train all.csv --data.text text --data.target y"
VOCABULARY_SIZE = 30_518  # with the four special tokens, BERT's
BERT_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
MINILM = {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 1536}
TINY_BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Case:
    """A recipe and its data. A rehearsal has fewer samples, and smaller networks."""

    write_files: Callable[[int, bool], str]  # takes the sample count, and whether this is a rehearsal
    sample_count: int
    flags: str = ""
    rehearsal_flags: str = ""


def write_idx_images(sample_count: int, is_rehearsal: bool) -> str:
    """Write noise images of Fashion-MNIST's size."""
    for prefix, count in (("train", sample_count), ("t10k", 20)):
        images, labels = rng.integers(0, 256, (count, 28, 28), np.uint8), (np.arange(count) % 10).astype(np.uint8)
        for name, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">2xBB{values.ndim}I", 8, values.ndim, *values.shape)
            Path(f"{prefix}-{name}-ubyte").write_bytes(header + values.tobytes())
    return "--data.root ."


def write_table(sample_count: int, is_rehearsal: bool) -> str:
    generate_data.write_table(sample_count)
    return "--data.train all.csv --data.target y"


def generate_texts(lengths: np.ndarray) -> list[str]:
    """Return texts with these word counts. Word frequencies follow Zipf's law."""
    return [" ".join(f"w{index}" for index in rng.zipf(1.2, length) % VOCABULARY_SIZE) for length in lengths]


def generate_reviews(sample_count: int) -> list[str]:
    """Return texts with log-normal lengths: a median of 55 words, and at most 250."""
    return generate_texts(rng.lognormal(4, 0.6, sample_count).clip(5, 250).astype(int))


def write_reviews(sample_count: int, is_rehearsal: bool) -> str:
    generate_data.write_csv_files({"text": generate_reviews(sample_count), "y": rng.choice(["a", "b"], sample_count)})
    return TEXT_FLAGS


def write_sentence_pairs(sample_count: int, is_rehearsal: bool) -> str:
    lengths = rng.lognormal(2.4, 0.35, sample_count).clip(4, 40).astype(int)
    target_lengths = lengths + rng.integers(-2, 3, sample_count)
    generate_data.write_csv_files({"text": generate_texts(lengths), "y": generate_texts(target_lengths)})
    return "--data.train all.csv --data.source text --data.target y"


def write_encoder(sizes: dict[str, int]) -> str:
    """Write a BERT with random weights, and a tokenizer for the words of `generate_texts`."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import BertConfig, BertModel

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{index}" for index in range(VOCABULARY_SIZE))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained("encoder")
    tokenizer.save("encoder/tokenizer.json")
    return "--model.backbone encoder"


def write_reviews_and_bert(sample_count: int, is_rehearsal: bool) -> str:
    return f"{write_reviews(sample_count, is_rehearsal)} {write_encoder(TINY_BERT if is_rehearsal else BERT_BASE)}"


def write_table_with_texts(sample_count: int, is_rehearsal: bool) -> str:
    columns = {name: rng.normal(size=sample_count).round(3) for name in ("a", "b", "c", "y")}
    generate_data.write_csv_files(columns | {"text": generate_reviews(sample_count)})
    return f"--data.train all.csv --data.target y {write_encoder(TINY_BERT if is_rehearsal else MINILM)}"


def write_photo(index: int) -> None:
    """Write a 500×375 JPEG file of about 100 kB, like ImageNet's."""
    photo_rng = np.random.default_rng(index)
    background = Image.fromarray(photo_rng.integers(0, 216, (12, 16, 3), np.uint8)).resize((500, 375))
    pixels = np.asarray(background) + photo_rng.integers(0, 40, (375, 500, 1), np.uint8)
    path = Path("photos", f"class_{index % 10}", f"{index}.jpg")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=90)


def write_photos(backbone: str, rehearsal_backbone: str, sample_count: int, is_rehearsal: bool) -> str:
    import timm

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_photo, range(sample_count)))
    name, size = (rehearsal_backbone, 32) if is_rehearsal else (backbone, 224)
    torch.save(timm.create_model(name).state_dict(), "weights.pt")
    return f"--data.train photos --model.backbone {name} --model.weights weights.pt --model.input_size {size}"


PHOTO_FLAGS = "--model.finetune whole --data.augment crop_flip --data.batch_size 64"
CASES = {
    "mlp": Case(write_idx_images, 60_000),
    "tiny_cnn": Case(write_idx_images, 30_000, rehearsal_flags="--model.widths [4,8]"),
    "vit": Case(write_idx_images, 30_000),
    "tabular": Case(write_table, 40_000),
    "bilstm": Case(write_reviews, 15_000, rehearsal_flags="--model.hidden 8 --model.embedding_size 8"),
    "seq2seq": Case(write_sentence_pairs, 20_000, rehearsal_flags="--model.width 16"),
    "resnet": Case(
        partial(write_photos, "resnet50.a1_in1k", "test_resnet.r160_in1k"),
        3200,
        f"{PHOTO_FLAGS} --model.two_stages false --model.freeze_batchnorm false",
    ),
    # The dropout and the clipping are those of transformers' Trainer.
    "text_finetune": Case(
        write_reviews_and_bert,
        6400,
        "--model.finetune whole --model.dropout 0.1 --data.batch_size 32 --trainer.gradient_clip_val 1",
    ),
    "vit_finetune": Case(
        partial(write_photos, "vit_small_patch14_dinov2.lvd142m", "test_vit.r160_in1k"), 3200, PHOTO_FLAGS
    ),
    "multimodal": Case(write_table_with_texts, 3200),
}
