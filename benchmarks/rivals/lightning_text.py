"""Train a word-level text model with tutorial-style Lightning code, and print the test accuracy or BLEU.

Usage: lightning_text.py {bilstm,seq2seq} DATA_DIRECTORY SEED
"""

import csv
import math
import re
import sys
from collections import Counter
from pathlib import Path

import sacrebleu
import torch
from lightning import LightningModule
from lightning_baseline import Classifier, fit_and_test, seed_everything
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader

PAD, UNKNOWN, START, END = range(4)
TOKEN_PATTERN = re.compile(r"\w+(?:['-]\w+)*|[^\w\s]")


class Vocabulary:
    """Maps the words that occur at least twice in `texts` to token IDs."""

    def __init__(self, texts: list[str]) -> None:
        counts = Counter(word for text in texts for word in TOKEN_PATTERN.findall(text))
        self.words = ["<pad>", "<unk>", "<s>", "</s>", *(word for word, count in counts.items() if count > 1)]
        self.ids = {word: index for index, word in enumerate(self.words)}

    def encode(self, text: str) -> Tensor:
        return torch.tensor([START, *(self.ids.get(word, UNKNOWN) for word in TOKEN_PATTERN.findall(text)), END])

    def decode(self, ids: list[int]) -> str:
        word_ids = ids[: ids.index(END)] if END in ids else ids
        return re.sub(r" ([.,!?;:])", r"\1", " ".join(self.words[index] for index in word_ids))


class BiLSTM(nn.Module):
    """A two-layer bidirectional LSTM that classifies its final hidden states."""

    def __init__(self, vocabulary_size: int, class_count: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, 128, PAD)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(512, class_count)

    def forward(self, ids: Tensor) -> Tensor:
        lengths = (ids != PAD).sum(1).cpu()
        packed = pack_padded_sequence(self.embedding(ids), lengths, True, enforce_sorted=False)
        _, (hidden, _) = self.lstm(packed)
        return self.head(torch.cat([hidden[-2], hidden[-1]], 1))


class Translator(LightningModule):
    """An encoder-decoder transformer, tested by greedy search without a key-value cache."""

    def __init__(self, source_vocabulary: Vocabulary, target_vocabulary: Vocabulary, references: list[str]) -> None:
        super().__init__()
        self.target_vocabulary = target_vocabulary
        self.references = references
        self.hypotheses = []
        self.source_embedding = nn.Embedding(len(source_vocabulary.words), 256)
        self.target_embedding = nn.Embedding(len(target_vocabulary.words), 256)
        self.transformer = nn.Transformer(256, 8, 3, 3, 512, batch_first=True, norm_first=True)
        self.head = nn.Linear(256, len(target_vocabulary.words))
        angles = torch.arange(256)[:, None] * torch.exp(torch.arange(128) * -math.log(1e4) / 128)
        self.register_buffer("positional_encoding", torch.stack([angles.sin(), angles.cos()], 2).flatten(1))

    def encode(self, source: Tensor) -> Tensor:
        embedded = self.source_embedding(source) + self.positional_encoding[: source.size(1)]
        return self.transformer.encoder(embedded, src_key_padding_mask=source == PAD)

    def decode(self, target: Tensor, memory: Tensor, source: Tensor) -> Tensor:
        embedded = self.target_embedding(target) + self.positional_encoding[: target.size(1)]
        causal_mask = nn.Transformer.generate_square_subsequent_mask(target.size(1), self.device)
        return self.transformer.decoder(embedded, memory, tgt_mask=causal_mask, memory_key_padding_mask=source == PAD)

    def training_step(self, batch: tuple) -> Tensor:
        source, target = batch
        logits = self.head(self.decode(target[:, :-1], self.encode(source), source))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), target[:, 1:].flatten(), ignore_index=PAD)
        self.log("loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch: tuple) -> None:
        source, _ = batch
        memory = self.encode(source)
        output = source.new_full((len(source), 1), START)
        while output.size(1) < 60 and not (output == END).any(1).all():
            next_ids = self.head(self.decode(output, memory, source)[:, -1]).argmax(1)
            output = torch.cat([output, next_ids[:, None]], 1)
        self.hypotheses += [self.target_vocabulary.decode(ids) for ids in output[:, 1:].tolist()]

    def on_test_epoch_end(self) -> None:
        self.log("score", sacrebleu.corpus_bleu(self.hypotheses, [self.references]).score)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-4)


def collate_samples(samples: list[tuple]) -> list[Tensor]:
    """Return one batch tensor per field of `samples`, with sequences padded to the longest."""
    columns = zip(*samples, strict=True)
    return [pad_sequence(column, batch_first=True) if column[0].ndim else torch.stack(column) for column in columns]


def train_classifier(data_directory: Path) -> float:
    """Return the test accuracy of a BiLSTM."""
    train, test = (
        list(csv.DictReader((data_directory / file_name).open(encoding="utf-8")))
        for file_name in ("train.csv", "test.csv")
    )
    vocabulary = Vocabulary([row["text"] for row in train])
    classes = sorted({row["label"] for row in train})

    def build_loader(rows: list[dict]) -> DataLoader:
        pairs = [(vocabulary.encode(row["text"]), torch.tensor(classes.index(row["label"]))) for row in rows]
        return DataLoader(pairs, 64, shuffle=rows is train, collate_fn=collate_samples)

    model = Classifier(BiLSTM(len(vocabulary.words), len(classes)), len(classes))
    return fit_and_test(model, build_loader(train), build_loader(test), 3)


def train_translator(data_directory: Path) -> float:
    """Return the test BLEU of a German-to-English Translator."""

    def read_lines(file_name: str) -> list[str]:
        return (data_directory / file_name).read_text(encoding="utf-8").splitlines()

    source_vocabulary = Vocabulary(read_lines("train.de"))
    target_vocabulary = Vocabulary(read_lines("train.en"))

    def build_loader(split_name: str) -> DataLoader:
        texts = zip(read_lines(f"{split_name}.de"), read_lines(f"{split_name}.en"), strict=True)
        pairs = [(source_vocabulary.encode(source), target_vocabulary.encode(target)) for source, target in texts]
        return DataLoader(pairs, 128, shuffle=split_name == "train", collate_fn=collate_samples)

    model = Translator(source_vocabulary, target_vocabulary, read_lines("test2016.en"))
    return fit_and_test(model, build_loader("train"), build_loader("test2016"), 3)


if __name__ == "__main__":
    network_name, data_directory, seed = sys.argv[1:]
    seed_everything(int(seed))
    score = {"bilstm": train_classifier, "seq2seq": train_translator}[network_name](Path(data_directory))
    print(f"score={score}")
