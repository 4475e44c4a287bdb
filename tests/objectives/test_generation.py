import random

import numpy as np
import pytest
import sacrebleu

from zoo.objectives import LossOptions, create_objective
from zoo.preprocessing import TextTarget
from zoo.preprocessing.features import tokenizer_training


def train_tokenizer(texts):
    return tokenizer_training.train_tokenizer(texts, "subword", 400, False)


@pytest.mark.parametrize(
    ("reference", "tokenizer"),
    [
        ("我们今天用 Python 写了一个程序。", "zh"),
        ("今日は図書館で本を読みました。", "char"),
        ("วันนี้ฉันไปอ่านหนังสือที่ห้องสมุด", "char"),
        ("ខ្ញុំទៅសាលារៀនរាល់ថ្ងៃ", "char"),
        ("나는 오늘 도서관에서 책을 많이 읽었다", "13a"),
        ("We flew to 北京 on Monday and came home late on Friday.", "13a"),
    ],
)
def test_bleu_tokenizer_depends_on_the_script(reference, tokenizer):
    target = TextTarget("target", "subword", train_tokenizer([reference]).to_str(), 64)
    objective = create_objective(target, LossOptions())

    def compute_bleu(output):
        texts = {"output": np.array([output], object), "reference": np.array([reference], object)}
        return objective.compute_scores(texts | {"loss": np.ones(1), "tokens": np.ones(1)})["bleu"]

    assert compute_bleu(reference) == pytest.approx(100)
    expected = sacrebleu.corpus_bleu([reference[3:]], [[reference]], tokenize=tokenizer)
    assert 0 < compute_bleu(reference[3:]) == pytest.approx(expected.score)
    assert f"tok:{tokenizer}" in objective.metric_notes["bleu_signature"]


def test_tokenizer_training_splits_only_overlong_words(monkeypatch):
    letters = "".join(random.Random(0).choices("acgt", k=3000))
    short_words = [" ".join(letters[start : start + 9] for start in range(0, 3000, 9))]
    expected = train_tokenizer(short_words).to_str()
    long_word_tokenizer = train_tokenizer(["a" * 20_000])
    assert max(map(len, long_word_tokenizer.get_vocab())) == tokenizer_training.MAX_WORD_BYTES
    assert long_word_tokenizer.decode(long_word_tokenizer.encode("a" * 5000).ids).strip() == "a" * 5000
    monkeypatch.setattr(tokenizer_training, "MAX_WORD_BYTES", 50_000)
    assert train_tokenizer(short_words).to_str() == expected
