"""What counts as a word of lyrics, and its form without case and punctuation."""

import re
import unicodedata

# Chinese and Japanese have no spaces, so each character is timed; small kana join the one before.
_UNSPACED = "\u3041-\u30fa\u3400-\u9fff"
_WORD = re.compile(
    rf"[^\w\s]*[{_UNSPACED}][ぁぃぅぇぉゃゅょァィゥェォャュョー]*[^\w\s]*|[^\s{_UNSPACED}]+"
)
_APOSTROPHES = str.maketrans("’‘ʼ`´", "'''''")


def split_words(line: str) -> list[str]:
    """Punctuation that stands alone is no word, but an ampersand is sung."""
    return [word for word in _WORD.findall(line) if word == "&" or plain(word)]


def plain(text: str) -> str:
    """Lower case, with letters, their marks, digits and inner apostrophes only."""
    text = unicodedata.normalize("NFKC", text.translate(_APOSTROPHES)).lower()
    kept = (c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    parts = (part.strip("'") for part in "".join(kept).split())
    return " ".join(part for part in parts if any(map(str.isalnum, part)))
