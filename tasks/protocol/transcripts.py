"""ML-SUPERB's targets: its text normalisation, its tokens and its monolingual runs."""

import re
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import polars as pl

from ... import UserError
from ..manifest import labels

REFERENCE = "_reference"
"""The column of a clip's normalised text."""
BLANK, UNKNOWN, END = "<blank>", "<unk>", "<sos/eos>"
BLANK_INDEX = 0
MONO_RUNS = {
    "eng1": "mls",
    "eng2": "nchlt",
    "eng3": "voxpopuli",
    "fra1": "voxforge",
    "fra2": "voxpopuli",
    "deu1": "swc",
    "deu2": "voxpopuli",
    "rus": "M-AILABS",
    "swa": "ALFFA",
    "swe": "NST",
    "jpn": "commonvoice",
    "cmn": "fleurs",
    "xty": "mexico-el",
}
"""The source of each run's train and dev."""
_ANNOTATION = re.compile(r"\[[^()]*\]")
_TAG = re.compile(r"\[[^\[\]]*\]")
_PUNCTUATION = str.maketrans("", "", string.punctuation)

Keep = Callable[[pl.DataFrame, pl.Expr, str], pl.DataFrame]
"""Filters clips, and counts the others under a reason."""


@dataclass(frozen=True)
class Target:
    """What a CTC head is trained to write."""

    has_tag: bool
    has_text: bool
    mono: str | None = None
    """One of `MONO_RUNS`, or a language."""

    @property
    def language(self) -> str | None:
        if self.mono is None:
            return None
        return self.mono[:3] if self.mono in MONO_RUNS else labels.standard(self.mono) or self.mono

    @property
    def in_phones(self) -> bool:
        return self.language in _PHONES

    def normalise(self, text: str) -> str:
        text = text if self.mono else _ANNOTATION.sub("", text)
        text = text.translate(_PUNCTUATION).upper().strip()
        return " ".join(_PHONES[self.language](text)) if text and self.language in _PHONES else text

    def tokens(self, language: str, reference: str | None) -> list[str]:
        written = (reference or "").split() if self.in_phones else list(reference or "")
        if not self.has_tag:
            return written
        return [tag(language), " ", *written] if self.has_text else [tag(language)]

    def line(self, tokens: Sequence[str]) -> str:
        return (" " if self.in_phones else "").join(tokens)

    def read(self, tokens: Sequence[str]) -> tuple[str | None, str]:
        """Parse an output into the language of its first tag, and its text without tags."""
        tags = [token[1:-1] for token in tokens if _is_tag(token)]
        text = self.line([token for token in tokens if not _is_tag(token)])
        return (tags[0] if tags else None), " ".join(text.split())

    def units(self, line: str) -> Sequence[str]:
        """What an error rate counts.

        As in ESPnet, runs of white space become one space before tags go, so a tag's space stays.
        """
        return line.split() if self.in_phones else _TAG.sub("", " ".join(line.split()))


def tag(language: str) -> str:
    return f"[{language}]"


def _is_tag(token: str) -> bool:
    return token.startswith("[")  # normalised text has no brackets


def vocabulary(targets: Iterable[Sequence[str]]) -> list[str]:
    """The CTC output tokens. As in ESPnet's recipe they include an end token, which is unused."""
    return [BLANK, UNKNOWN, *sorted({token for target in targets for token in target}), END]


def with_references(
    clips: pl.DataFrame, target: Target, source: str, keep: Keep, verbatim: bool = False
) -> pl.DataFrame:
    """The clips that a transcription task uses, with their `REFERENCE`: in NFC, or `verbatim`."""
    if "text" not in clips.columns:
        raise UserError(f"{source} has no 'text' column. Add each clip's transcript under it.")
    if target.mono:
        clips = _monolingual(clips, target, source, keep)
    texts = clips["text"].cast(pl.String)
    references = [target.normalise(t or "") for t in (texts if verbatim else texts.str.normalize())]
    clips = clips.with_columns(pl.Series(REFERENCE, references, pl.String))
    clips = keep(clips, pl.col(REFERENCE) != "", "clips with no transcript")
    if clips.is_empty():
        raise UserError(f"No clip that is used of {source} has a transcript. Fill in 'text'.")
    return clips


def _monolingual(clips: pl.DataFrame, target: Target, where: str, keep: Keep) -> pl.DataFrame:
    """Train and dev come from the run's source; test pools every source of the language."""
    if target.language not in (languages := set(clips["language"].unique())):
        raise UserError.unknown(f"language of {where} for mono=", target.language, languages)
    clips = keep(clips, pl.col("language") == target.language, "in another language")
    source = MONO_RUNS.get(target.mono or "")
    if source in set(clips["source"].unique()):
        is_test = ~pl.col("split").is_in(["train", "dev"]).fill_null(True)
        return keep(clips, is_test | pl.col("source").eq_missing(source), "from another source")
    if source and target.mono != target.language and (clips["split"] == "train").any():
        raise UserError(
            f"mono={target.mono} trains on the source '{source}', which {where} lacks. "
            f"Use mono={target.language} to train on all sources."
        )
    return clips


def _import_g2p(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f"This language is scored on phones, which need {module.partition('.')[0]}. "
            "Install it with: pip install pyopenjtalk pypinyin"
        ) from error


def _japanese_phones(text: str) -> list[str]:
    return _import_g2p("pyopenjtalk").g2p(text).split()


def _mandarin_phones(text: str) -> list[str]:
    """Each syllable's initial, and its final with the tone."""
    pinyin, parts = _import_g2p("pypinyin"), _import_g2p("pypinyin.contrib.tone_convert")
    phones = []
    for syllable in pinyin.lazy_pinyin(text, style=pinyin.Style.TONE3):
        is_sound = syllable[-1].isalnum()
        own = [parts.to_initials(syllable), parts.to_finals_tone3(syllable)]
        phones += own if is_sound else syllable.split()
    return [phone for phone in phones if phone and not phone.isdigit()]


_PHONES = {"jpn": _japanese_phones, "cmn": _mandarin_phones}
