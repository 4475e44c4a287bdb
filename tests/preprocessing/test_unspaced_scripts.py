"""Chinese, Japanese and Thai, which have no spaces between words."""

import numpy as np
import pytest

from zoo.preprocessing import Text
from zoo.preprocessing.features.column_types import infer_column_kind
from zoo.preprocessing.features.tokenizer_training import infer_tokenizer_style, train_tokenizer
from zoo.readers import ReadOptions, read_table

WORDS = {
    "Chinese": "这个 产品 质量 非常 不错 物流 很快 价格 便宜 客服 态度 一般",
    "Japanese": "この 商品は とても 使いやすい 配送が 早かった デザインも 気に入り ました 少し",
    "Thai": "สินค้า คุณภาพ ดีมาก จัดส่ง รวดเร็ว ราคา ถูกใจ บริการ ประทับใจ แนะนำ",
}


def make_sentences(language, count=60, separator=""):
    rng, words = np.random.default_rng(0), WORDS[language].split()
    return [separator.join(rng.choice(words, 7, replace=False)) for _ in range(count)]


def infer_kind(texts):
    return infer_column_kind(read_table({"cells": texts}, [], ReadOptions()), "cells")


@pytest.mark.parametrize("language", WORDS)
def test_sentences_are_text(language):
    sentences = make_sentences(language)
    assert infer_kind(sentences) == "free text"
    assert infer_tokenizer_style(sentences) == infer_tokenizer_style(sentences * 20) == "subword"


def test_short_names_and_codes_are_not_text():
    assert infer_kind([family + given for family in "王李张刘陈杨" for given in "伟芳娜敏静"]) == "ID"
    assert infer_kind([f"京A{number * 37:05}" for number in range(40)]) == "ID"
    assert infer_kind(["北京市", "上海市", "内蒙古自治区"] * 20) == "category"


@pytest.mark.parametrize("language", WORDS)
@pytest.mark.parametrize("style", ["subword", "word", "basic_english"])
def test_new_sentences_consist_of_tokens_seen_in_training(language, style):
    sentences = make_sentences(language)
    tokenizer = train_tokenizer(sentences[:50], style, 30_000, lowercase=True, min_frequency=1)
    encodings = [tokenizer.encode(sentence).ids for sentence in sentences]
    assert set().union(*encodings[50:]) <= set().union(*encodings[:50])
    assert [text.strip() for text in tokenizer.decode_batch(encodings)] == sentences


def test_segmented_words_are_not_split():
    tokenizer = train_tokenizer(make_sentences("Chinese", separator=" "), "word", 100, False)
    assert tokenizer.encode("质量 不错").tokens == ["质量", "不错"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("iPhone很好", ["iphone", "很", "好"]), ("ดีมาก", ["ดีมา", "ก"]), ("हिन्दी भाषा", ["हिन्दी", "भाषा"])],
)
def test_explanations_split_at_scripts_and_keep_combining_marks(text, expected):
    feature = Text("text", "char", "", 64).fit_tokenizer([text])
    (occlusion,) = feature.occlude_words([text])
    assert occlusion.names == expected
