"""Finding and counting words, in scripts with and without spaces between them."""

import re
from collections.abc import Sequence

# The contents of character classes, valid for both `re` and the tokenizers library.
HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
KANA = "\u3040-\u30ff\uff66-\uff9f"
# Thai, Lao, Tibetan, Burmese, Khmer, the Tai scripts, Balinese, Yi and Javanese.
OTHER_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\ua000-\ua4cf\ua980-\ua9df"
UNSPACED = HAN + KANA + OTHER_UNSPACED
# \w omits combining marks: accents, and the vowel signs of Hebrew, Arabic and the Indic scripts.
COMBINING_MARKS = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff"

UNSPACED_CHARACTER = re.compile(f"[{UNSPACED}]")
CHARACTERS_PER_WORD = {  # typical lengths
    re.compile(f"[{HAN}]"): 1.6,
    re.compile(f"[{KANA}]"): 2.5,
    re.compile(f"[{OTHER_UNSPACED}]"): 4.0,
}
SPACED_WORD = rf"(?:[^\W{UNSPACED}]|[{COMBINING_MARKS}])+"
# Segmenting an unspaced script needs a dictionary, so its unit is one Han character, or a run of
# about a word's length that doesn't end before a combining mark.
WORD_PATTERN = re.compile(
    rf"[{HAN}]|[{KANA}]{{1,3}}|[{OTHER_UNSPACED}]{{1,4}}(?:(?!\w)[{OTHER_UNSPACED}])*"
    rf"|{SPACED_WORD}(?:['’]{SPACED_WORD})?"
)


def count_words(text: str) -> float:
    """Return the number of words in `text`, estimated from its length in an unspaced script."""
    if text.isascii() or not UNSPACED_CHARACTER.search(text):
        return len(text.split())
    unspaced_count = sum(len(script.findall(text)) / length for script, length in CHARACTERS_PER_WORD.items())
    return max(len(text.split()), unspaced_count + len(re.findall(SPACED_WORD, text)))


def are_unsegmented(texts: Sequence[str]) -> bool:
    """Return whether whitespace marks too few of the word boundaries in `texts` to split at it."""
    return sum(map(count_words, texts)) > 1.5 * sum(len(text.split()) for text in texts)
