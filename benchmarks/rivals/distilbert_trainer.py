"""Fine-tune DistilBERT with transformers' Trainer, configured as in its guide, and print the test accuracy.

Usage: distilbert_trainer.py TRAIN_FILE_STEM DATA_DIRECTORY SEED
"""

import sys

import pandas as pd
from scoring import report_test_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

MODEL_NAME = "distilbert/distilbert-base-uncased"

if __name__ == "__main__":
    train_stem, data_directory, seed = sys.argv[1:]
    set_seed(int(seed))
    train, test = (pd.read_csv(f"{data_directory}/{stem}.csv") for stem in (train_stem, "test"))
    classes = pd.Index(train.label.unique())
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)

    def encode_samples(table: pd.DataFrame) -> list[dict]:
        pairs = zip(table.text, classes.get_indexer(table.label).tolist(), strict=True)
        return [{**tokenizer(text, truncation=True), "label": label} for text, label in pairs]

    trainer = Trainer(
        AutoModelForSequenceClassification.from_pretrained(MODEL_NAME, num_labels=len(classes)),
        TrainingArguments(
            learning_rate=2e-5,
            per_device_train_batch_size=16,
            num_train_epochs=2,
            weight_decay=0.01,
            save_strategy="no",
            seed=int(seed),
        ),
        train_dataset=encode_samples(train),
        processing_class=tokenizer,
    )
    trainer.train()
    report_test_score(
        lambda: (classes[trainer.predict(encode_samples(test)).predictions.argmax(1)] == test.label).mean()
    )
