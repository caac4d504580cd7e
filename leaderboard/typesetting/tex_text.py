"""Text for pdflatex with no package and only its scalable fonts, and how wide that will be."""

import re
import unicodedata
from functools import cache, lru_cache

from .wrapping import pieces

_SYMBOLS = {
    **{character: f"\\{character}" for character in "&%#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
    # The text commands for these would bring a bitmap font into the paper.
    **{"$": r"$\mathdollar$", "°": r"$^\circ$", "¤": r"$\diamond$", "•": r"$\bullet$"},
    **{"†": r"$\dagger$", "‡": r"$\ddagger$", "§": r"$\mathsection$", "¶": r"$\mathparagraph$"},
    **{"−": "$-$", "±": r"$\pm$", "×": r"$\times$", "«": r"$\ll$", "¬": r"$\neg$"},
    **{"≤": r"$\leq$", "≥": r"$\geq$", "·": r"$\cdot$", "µ": r"$\mu$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "…": r"\dots{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"–": "--", "—": "---", '"': "''", "`": r"\`{}", "‘": "{`}", "’": "'", "“": "``", "”": "''"},
    **{"ß": r"\ss{}", "æ": r"\ae{}", "œ": r"\oe{}", "ø": r"\o{}", "ł": r"\l{}", "ı": r"\i{}"},
    **{"Æ": r"\AE{}", "Œ": r"\OE{}", "Ø": r"\O{}", "Ł": r"\L{}", "\ufffd": "?"},
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)
# Upper bounds for Computer Modern at 10 pt, which is wider than Times. Other characters take 1.1.
_EMS = {
    character: ems
    for ems, characters in {
        0.28: "il.,:;!'|[]",
        0.34: " -fj",
        0.40: "rst()I_",
        0.45: "cez",
        0.50: '0123456789ago/*?–$"{}\\~^`†‡§°¤•',
        0.56: "bdhknpquvxyJS",
        0.79: "wABCDEFGHKLNOPQRTUVXYZ=+<>±−×&@¬¶",
        0.92: "mM%#",
    }.items()
    for character in characters
}
_SMALL_TYPE_WIDENING = 1.07
BOLD_WIDENING = 1.16
# LaTeX can stretch a caption's line by more than this, so no line sticks out.
_UNBROKEN_EMS = 10


@cache
def can_print(character: str) -> bool:
    return _written(character) is not None


@lru_cache(maxsize=1 << 14)
def ems(text: str) -> float:
    """At least its width in type of 8 pt or more."""
    return _SMALL_TYPE_WIDENING * sum(_EMS.get(character, 1.1) for character in text)


def escaped(text: str) -> str:
    """What pdflatex cannot print stays as it is, which only a comment allows."""
    # Two hyphens would join into a dash.
    parts = re.split(r"(?<=-)(?=-)", " ".join(text.split()))
    return "{}".join("".join(_written(c) or c for c in part) for part in parts)


def prose(text: str) -> str:
    """Escaped, and with places at which a long name may be broken."""
    words = (pieces(word, _UNBROKEN_EMS, ems) for word in text.split())
    return " ".join(r"\allowbreak{}".join(map(escaped, word)) for word in words)


@cache
def _written(character: str) -> str | None:
    if character in _SYMBOLS or " " <= character <= "~":
        return _SYMBOLS.get(character, character)
    letter, *accents = unicodedata.normalize("NFD", character)
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    return None
