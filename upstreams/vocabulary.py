"""What a CTC checkpoint's files say of its columns: their tokens, the blank and the language."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import langcodes

from .. import UserError

VOCABULARY_FILE, TOKENIZER_FILE = "vocab.json", "tokenizer_config.json"
WORD_BREAKS = ("|", " ", "▁", "<space>")
_SPECIAL = re.compile(r"[<\[](/?s|bos|eos|pad|unk)[>\]]", re.IGNORECASE)
_BLANK = re.compile(r"[<\[](?:ctc_)?(?:pad|blank|blk|eps)[>\]]|blank|[_εϵ]?", re.IGNORECASE)
_CHOOSE = "Choose one in a card, as in 'options: {{output: logits, language: {}}}'."


@dataclass(frozen=True)
class Vocabulary:
    path: Path
    tokens: dict[int, str]
    """By column."""
    config_blank: Any
    """The config's `pad_token_id`."""
    pad_token: str | None
    word_break: str
    language: str | None
    """Its key in a vocab.json that is nested by language, as MMS's are."""
    needs_adapter: bool
    """Whether the checkpoint's own weights are another language's."""

    def spoken(self, num_columns: int) -> dict[int, str]:
        """By name, since a config's `bos_token_id` is often a default that points at a letter."""
        return {
            column: "|" if token == self.word_break else token
            for column, token in self.tokens.items()
            if column in range(num_columns) and not _SPECIAL.fullmatch(token)
        }

    def check_size(self, num_columns: int) -> None:
        """A language's head has a column for each token, and perhaps for `<s>` and `</s>`."""
        size = max(self.tokens) + 1
        is_cut = self.spoken(num_columns) != self.spoken(size)
        if self.language and (is_cut or num_columns > size + 2):
            raise UserError(
                f"{self.path} has {size} tokens for {self.language}, but the weights write "
                f"{num_columns}. Put that language's adapter.{self.language}.safetensors beside it."
            )

    def is_letter(self, column: int) -> bool:
        token = self.tokens.get(column, "")
        is_sign = token[:1] in "<[" or not any(map(str.isalnum, token))
        return not (is_sign or column in self._named_blanks)

    def is_break(self, column: int) -> bool:
        return self.tokens.get(column) in (*WORD_BREAKS, self.word_break)

    def stated_blank(self, num_columns: int) -> int | None:
        """The config's, unless that is text or another language's and a token is named as one."""
        own = [self.config_blank] if self.config_blank in range(num_columns) else []
        named = [column for column in self._named_blanks if column < num_columns]
        is_suspect = self.language or any(self.is_letter(c) or self.is_break(c) for c in own)
        return next(iter(named + own if is_suspect else own + named), None)

    @property
    def _named_blanks(self) -> list[int]:
        """The tokenizer's own comes first, then the tags."""
        names = {
            column: (token != self.pad_token, len(token) < 2)
            for column, token in self.tokens.items()
            if token == self.pad_token or (_BLANK.fullmatch(token) and not self.is_break(column))
        }
        return sorted(names, key=names.__getitem__)


def read_vocabulary(folder: Path, language: str | None, spoken: Sequence[str]) -> Vocabulary:
    """Of several, that of `language`, or else of what is `spoken`, or else the tokenizer's own."""
    path = folder / VOCABULARY_FILE
    columns, tokenizer = read_settings(path), read_settings(folder / TOKENIZER_FILE)
    own = tokenizer.get("target_lang")
    if columns and all(isinstance(each, dict) for each in columns.values()):
        names = list(columns)
        own = names[0] if len(names) == 1 else own
        wanted = [language] if language else spoken if len(names) > 1 else []
        language = _choose(path, names, wanted or ([str(own)] if own else []))
        columns = columns[language]
    elif language:
        raise UserError(f"{path} has no vocabulary for each language. Remove the card's language.")
    tokens = {column: token for token, column in columns.items() if isinstance(column, int)}
    if not tokens:
        raise UserError(f"{path} maps no tokens to the head's columns. Save the tokenizer again.")
    pad, word_break = (
        token.get("content") if isinstance(token, dict) else token
        for token in map(tokenizer.get, ("pad_token", "word_delimiter_token"))
    )
    config_blank = read_settings(folder / "config.json").get("pad_token_id", 0)
    needs_adapter = language not in (None, own)
    return Vocabulary(path, tokens, config_blank, pad, word_break or "|", language, needs_adapter)


def read_settings(path: Path) -> dict[str, Any]:
    """A checkpoint's JSON file; empty if it has none."""
    try:
        settings = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Fetch or save it again.") from error
    return settings if isinstance(settings, dict) else {}


def _choose(path: Path, names: list[str], wanted: Sequence[str]) -> str:
    if len(wanted) != 1:
        songs = f", and the songs are in {', '.join(wanted)}" if wanted else ""
        raise UserError(f"{path} holds several languages{songs}. {_CHOOSE.format(names[0])}")
    if wanted[0] in names:
        return wanted[0]
    matches = [name for name in names if _code(name) == _code(wanted[0])]
    if len(matches) == 1:
        return matches[0]
    offered = matches or names
    listed = ", ".join(offered[:20]) + ", ..." * (len(offered) > 20)
    raise UserError(
        f"{path} has no vocabulary '{wanted[0]}', but has {listed}. {_CHOOSE.format(offered[0])}"
    )


def _code(name: str) -> str:
    """`fr`, `fra` and `fra-script_latin` are one language."""
    code = name.partition("-")[0]
    return langcodes.standardize_tag(code) if langcodes.tag_is_valid(code) else code
