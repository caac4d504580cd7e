"""The few fields that may or may not hold a path. All other text is shown as it is."""

import re

from ..record.schema import Result

_HAS_FOLDER = re.compile(r"(?:^|[:=]|(?<!\+)\+)(?:(?:/+[^/]+|~[^/]*|\.\.)/+[\w.]|\\)")


def has_folder(text: str) -> bool:
    return bool(_HAS_FOLDER.search(text))


def file_name(text: str) -> str:
    """Of a manifest's cell, such as a clip's id, or of a candidate upstream."""
    return re.split(r"[/\\]", text.partition("?")[0])[-1] if has_folder(text) else text


def public_name(place: str) -> str | None:
    """Of a place on someone's machine, only a manifest's or card's name may be shown."""
    is_kept = re.fullmatch(r"/[^+]*\.(csv|tsv|jsonl?|parquet|ya?ml)", place)
    return file_name(place) if is_kept else None


def key_and_value(text: str) -> str:
    """`key=value`, without the folders."""
    key, _, value = text.partition("=")
    return f"{key}={public_name(value) or 'PATH'}" if has_folder(text) else text


def corpus_name(result: Result) -> str:
    """A manifest takes its folder's name, which for a home folder is the user's."""
    sources = "/".join(str(result["config"].get(key)) for key in ("data", "speech"))
    users = re.findall(r"[\\/](?:home\d*|Users)[\\/]+([^\\/]+)", sources)
    return "+".join("home" if name in users else name for name in result["data"]["name"].split("+"))
