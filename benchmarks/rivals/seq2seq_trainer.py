"""Fine-tune t5-small on English to German with transformers' Seq2SeqTrainer, and print the BLEU of greedy search.

Usage: seq2seq_trainer.py DATA_DIRECTORY SEED
"""

import sys
from pathlib import Path

import numpy as np
import sacrebleu
from scoring import report_test_score
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    set_seed,
)

MODEL_NAME = "google-t5/t5-small"
PREFIX = "translate English to German: "

if __name__ == "__main__":
    data_directory, seed = sys.argv[1:]
    set_seed(int(seed))
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    model = AutoModelForSeq2SeqLM.from_pretrained(MODEL_NAME)

    def read_lines(file_name: str) -> list[str]:
        return Path(data_directory, file_name).read_text("utf-8").splitlines()

    def encode_pairs(stem: str) -> list[dict]:
        pairs = zip(read_lines(f"{stem}.en"), read_lines(f"{stem}.de"), strict=True)
        return [dict(tokenizer(PREFIX + source, text_target=target)) for source, target in pairs]

    trainer = Seq2SeqTrainer(
        model,
        Seq2SeqTrainingArguments(
            learning_rate=3e-4,
            per_device_train_batch_size=16,
            per_device_eval_batch_size=64,
            num_train_epochs=2,
            predict_with_generate=True,
            save_strategy="no",
            seed=int(seed),
        ),
        data_collator=DataCollatorForSeq2Seq(tokenizer, model),
        train_dataset=encode_pairs("train"),
        processing_class=tokenizer,
    )
    trainer.train()

    def compute_bleu() -> float:
        ids = trainer.predict(encode_pairs("test2016"), num_beams=1, max_length=128).predictions
        outputs = tokenizer.batch_decode(np.where(ids < 0, tokenizer.pad_token_id, ids), skip_special_tokens=True)
        return sacrebleu.corpus_bleu(outputs, [read_lines("test2016.de")]).score

    report_test_score(compute_bleu)
