"""Subwords for both languages, by SentencePiece's byte-pair encoding."""

import dataclasses
import functools
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from vit_jax.system.errors import UserError

PAD, UNKNOWN, START, END = range(4)


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    content: bytes = dataclasses.field(repr=False)  # SentencePiece's model file

    @classmethod
    def learn(cls, sentences: Sequence[str], most: int) -> "Vocabulary":
        import sentencepiece

        file = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=file,
                model_type="bpe",
                vocab_size=most,
                hard_vocab_limit=False,
                character_coverage=1.0,
                pad_id=PAD,
                unk_id=UNKNOWN,
                bos_id=START,
                eos_id=END,
                minloglevel=2,
            )
        except RuntimeError as error:
            raise UserError(
                f"Cannot learn config.model.vocabulary ({most}) subwords: it must be more than the "
                f"number of different characters. ({str(error).rpartition('] ')[2][:120]})"
            ) from None
        return cls(file.getvalue())

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """Each ends with END."""
        return self._processor.encode(list(sentences), add_eos=True) if sentences else []

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(self._processor.decode(list(map(int, tokens))).split())

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        return [self._processor.id_to_piece(int(token)) for token in tokens]

    @functools.cached_property
    def _processor(self) -> Any:
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_proto=self.content)


def padded(sentences: Sequence[Sequence[int]], length: int, rows: int | None = None) -> np.ndarray:
    array = np.full((rows or len(sentences), length), PAD, np.int32)
    for row, tokens in zip(array, sentences, strict=False):
        row[: len(tokens)] = tokens
    return array
