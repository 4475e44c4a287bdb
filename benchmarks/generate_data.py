"""Write synthetic data into the working directory.

Tables and texts go to all.csv, and their first row to one.csv. Images go to all/, and the first one to one.png.

Usage: generate_data.py {tabular,bilstm,seq2seq,tiny_cnn} SAMPLE_COUNT
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from PIL import Image

rng = np.random.default_rng(0)


def write_csv_files(columns: dict) -> None:
    table = pa.table(columns)
    pyarrow.csv.write_csv(table, "all.csv")
    pyarrow.csv.write_csv(table[:1], "one.csv")


def write_table(row_count: int) -> None:
    """Write eight numeric columns, four categorical columns and a regression target."""
    columns = {f"x{index}": rng.normal(size=row_count).round(3) for index in range(8)}
    for index in range(4):
        columns[f"c{index}"] = np.char.add("k", rng.integers(20, size=row_count).astype(str))
    write_csv_files(columns | {"y": columns["x0"] * columns["x1"] + rng.normal(size=row_count)})


def generate_texts(text_count: int, vocabulary_size: int, length_limit: int) -> list[str]:
    """Return texts of 5 to `length_limit - 1` random words, whose frequencies follow Zipf's law."""
    words = np.array(["".join(rng.choice(list("aeioukltsnr"), 6)) for _ in range(vocabulary_size)])
    lengths = rng.integers(5, length_limit, text_count)
    return [" ".join(words[rng.zipf(1.3, length) % vocabulary_size]) for length in lengths]


def write_labeled_texts(row_count: int) -> None:
    """Write texts whose class is "b" if they start with a vowel, and "a" otherwise."""
    texts = generate_texts(row_count, 20_000, 40)
    write_csv_files({"text": texts, "y": ["b" if text[0] in "aeiou" else "a" for text in texts]})


def write_text_pairs(row_count: int) -> None:
    """Write texts whose target is the reversed text."""
    texts = generate_texts(row_count, 200, 12)
    write_csv_files({"text": texts, "y": [text[::-1] for text in texts]})


def write_images(image_count: int) -> None:
    """Write 28×28 noise images in ten classes that differ in brightness."""
    for index in range(image_count):
        label = index % 10
        Path("all", str(label)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(0, 160 + 10 * label, (28, 28), np.uint8))
        image.save(f"all/{label}/{index}.png")
    shutil.copyfile("all/0/0.png", "one.png")


if __name__ == "__main__":
    writers = {
        "tabular": write_table,
        "bilstm": write_labeled_texts,
        "seq2seq": write_text_pairs,
        "tiny_cnn": write_images,
    }
    writers[sys.argv[1]](int(sys.argv[2]))
