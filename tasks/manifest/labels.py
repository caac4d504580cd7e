"""Standardises language labels. Varieties and macrolanguages are never merged."""

import re
from collections import Counter
from collections.abc import Iterable

import langcodes

# Withdrawn two-letter codes that corpora such as VoxLingua107 still use.
_WITHDRAWN_CODES = {"iw": "he", "jw": "jv", "in": "id", "ji": "yi"}
_TAG = re.compile(r"([a-z]{2,3})(?:-([a-z]{4}))?(?:-([a-z]{2}|\d{3}))?")


def unify(labels: Iterable[str]) -> dict[str, str]:
    """Map each label to its standard spelling; an unknown one, to its most frequent casing."""
    counts = Counter(labels)
    most_frequent: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        most_frequent.setdefault(label.casefold(), label)
    found = {label: standard(label) for label in most_frequent.values()}
    names = {label: _code_of_name(label, alternatives=True) for label in found}
    # Bengali joins `bn`. But Castilian beside Spanish, or the accent Scottish, is its own class.
    joinable = {code for label, code in found.items() if not names[label]} - {None}
    claims = Counter(code for code in names.values() if code in joinable)
    spelled = {
        label: code or (claims[names[label]] == 1 and names[label]) or label
        for label, code in found.items()
    }
    return {label: spelled[most_frequent[label.casefold()]] for label in counts}


def standard(label: str) -> str | None:
    """ISO 639-3 for a language (`eng`), BCP 47 for a variety (`pt-BR`), None if it is neither."""
    tag = label.lower().replace("_", "-")
    if match := _TAG.fullmatch(tag):
        language, script, region = match.groups()
        code = _three_letter_code(language)
        if code and not (script or region):
            return code
        if code and langcodes.tag_is_valid(tag):
            subtags = [_shortest_code(code), script and script.title(), region and region.upper()]
            return "-".join(filter(None, subtags))
    return _code_of_name(label)


def _three_letter_code(code: str) -> str | None:
    code = _WITHDRAWN_CODES.get(code, code)
    if not langcodes.tag_is_valid(code):
        return None
    if len(code) == 2:
        return langcodes.Language.get(code, normalize=False).to_alpha3()
    # Only library codes (`ger`) are respelled: normalising all would fold `tgl` into `fil`.
    normalised = langcodes.Language.get(code)
    return normalised.to_alpha3() if normalised.to_alpha3(variant="B") == code else code


def _shortest_code(code: str) -> str:
    short = langcodes.Language.get(code).language or code
    return short if _three_letter_code(short) == code else code


def _code_of_name(name: str, alternatives: bool = False) -> str | None:
    """From a language's usual English or own name; with `alternatives`, from any English one."""
    language = _find(name)
    if language is None or len(name) <= 3:
        return None
    is_usual = name.casefold() in (
        language.display_name().casefold(),
        language.autonym().casefold(),
    )
    # `find` also matches prefixes, which would turn the accent "English RP" into English.
    is_exact = _find(name, "en") == language != _find(name[:-1], "en")
    return standard(str(language)) if is_usual or (alternatives and is_exact) else None


def _find(name: str, written_in: str | None = None) -> langcodes.Language | None:
    try:
        return langcodes.find(name, written_in)
    except LookupError:
        return None
