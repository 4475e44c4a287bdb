"""The input of a pretrained encoder-decoder."""

from dataclasses import dataclass
from typing import ClassVar

from zoo.preprocessing.features.text import PretrainedText


@dataclass(frozen=True)
class PretrainedSourceText(PretrainedText):
    """Texts as a pretrained encoder-decoder's tokens. The network prepends `leading_ids` to each."""

    type_name: ClassVar = "PretrainedSourceText"

    prefix: str = ""  # names the task, such as "summarize:"
    added_characters: str = ""  # those of the training texts that the pretrained tokenizer lacked

    @property
    def leading_ids(self) -> list[int]:
        return self.get_leading_ids(self.prefix)

    def get_leading_ids(self, prefix: str) -> list[int]:
        """Return the backbone's ids of the tokens that precede a text: its start token, if any, and `prefix`."""
        encoding = self.tokenizer.encode("1")
        start_ids = encoding.ids[: encoding.special_tokens_mask.index(0)]
        return start_ids + self.tokenizer.encode(prefix, add_special_tokens=False).ids

    def __str__(self) -> str:
        return super().__str__() + (f", after the prefix {self.prefix!r}" if self.prefix else "")
