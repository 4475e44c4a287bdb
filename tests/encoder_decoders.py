"""Tiny encoder-decoders with random weights, saved as transformers saves each family."""

import io
import json
import string
from pathlib import Path

import torch
from helpers import make_pair_rows
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

FAMILIES = ("t5", "flan-t5", "bart", "marian")
TEXTS = [text for row in make_pair_rows() for text in row.values()] + ["spell: count:"]
T5_SIZES = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
BART_SIZES = {"d_model": 16, "max_position_embeddings": 40, "init_std": 0.5} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
}


def write_t5_tokenizer(directory):
    words = sorted({f"▁{word}" for text in TEXTS for word in text.split() if not word.isdigit()})
    pieces = ["<pad>", "</s>", "<unk>", "▁", *words, *string.digits, *string.ascii_lowercase]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 2))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(directory / "tokenizer.json"))
    return len(pieces)


def write_bart_tokenizer(directory):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>"]
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=special_tokens, show_progress=False)
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.save(str(directory / "tokenizer.json"))
    return tokenizer.get_vocab_size()


def write_marian_tokenizer(directory):
    """Write a SentencePiece model for each side, and vocab.json, whose ids differ from theirs."""
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    pieces = set()
    for side, texts in (("source", TEXTS[:-1:2]), ("target", TEXTS[1::2])):
        model = io.BytesIO()
        options = {"vocab_size": 30, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
        SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=model, **options)
        (directory / f"{side}.spm").write_bytes(model.getvalue())
        processor = SentencePieceProcessor(model_proto=model.getvalue())
        pieces.update(map(processor.id_to_piece, range(3, len(processor))))
    tokens = ["</s>", "<unk>", ">>eng<<", ">>deu<<", *sorted(pieces), "<pad>"]
    (directory / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    return len(tokens)


def write_encoder_decoder(directory, family="t5"):
    """Write a model of `family` that reads and writes the texts of `make_pair_rows`, and return its directory."""
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    directory = Path(directory)
    directory.mkdir(exist_ok=True)
    if family == "bart":
        options = BART_SIZES | {"vocab_size": write_bart_tokenizer(directory)}
    elif family == "marian":
        size = write_marian_tokenizer(directory)
        options = BART_SIZES | {"vocab_size": size, "decoder_vocab_size": size, "scale_embedding": True}
        options |= {"pad_token_id": size - 1, "decoder_start_token_id": size - 1, "eos_token_id": 0}
    else:
        tasks = {name: {"prefix": f"{name}: "} for name in ("spell", "count")}
        options = T5_SIZES | {"vocab_size": write_t5_tokenizer(directory) + 2, "task_specific_params": tasks}
    if family == "flan-t5":
        options |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(family.removeprefix("flan-"), **options))
    generation = model.generation_config
    generation.forced_eos_token_id = None
    if family == "flan-t5":
        model.lm_head.weight = torch.nn.Parameter(0.4 * torch.randn_like(model.lm_head.weight))
    elif family in ("bart", "marian"):
        model.final_logits_bias.normal_()[0, generation.eos_token_id] = 3  # so that outputs end at varied lengths
        generation.forced_bos_token_id = 0 if family == "bart" else None
        generation.bad_words_ids = [[generation.pad_token_id]] if family == "marian" else None
    model.save_pretrained(directory)
    return directory
