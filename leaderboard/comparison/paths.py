"""The few fields that may or may not hold a path. All other text is shown as it is."""

import re

from ..record.schema import Result

_HAS_FOLDER = re.compile(r"(?:^|[:=]|(?<!\+)\+)(?:(?:/+[^/]+|~[^/]*|\.\.)/+[\w.]|\\)")


def file_name(text: str) -> str:
    """Of a manifest's cell, such as a clip's id, or of a candidate upstream."""
    return re.split(r"[/\\]", text.partition("?")[0])[-1] if _HAS_FOLDER.search(text) else text


def key_and_value(text: str) -> str:
    """`key=value`. Of a place on someone's machine, only a manifest's or card's name is kept."""
    if not _HAS_FOLDER.search(text):
        return text
    is_kept = re.fullmatch(r"[^=]*=/[^+]*\.(csv|tsv|jsonl?|parquet|ya?ml)", text)
    return f"{text.partition('=')[0]}={file_name(text) if is_kept else 'PATH'}"


def corpus_name(result: Result) -> str:
    """A manifest takes its folder's name, which for a home folder is the user's."""
    sources = "/".join(str(result["config"].get(key)) for key in ("data", "speech"))
    users = re.findall(r"[\\/](?:home\d*|Users)[\\/]+([^\\/]+)", sources)
    return "+".join("home" if name in users else name for name in result["data"]["name"].split("+"))
