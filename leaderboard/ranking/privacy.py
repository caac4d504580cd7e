"""What a published page may say of a text that came from someone's machine."""

import re
import unicodedata

from ..record.storage import Result

# Linguists write sounds between slashes: `/θ/-fronting`, `/r/-/l/`.
_SOUNDS = r"[^\s/]{1,3}/(?:-/[^\s/]{1,3}/)*(?:-\w+)?(?![^\s,;)])"
_ROOT = rf"(?:file://+|~[\w.-]*/|/(?!\s|{_SOUNDS})|[A-Za-z]:[\\/]|\\\\|~\\|(?:\.\.[\\/])++)"
_SCHEMES = r"(?:\w{2,}:(?!//)){0,2}"
_HOME = re.compile(
    rf"(?:^|(?<=[\s:=+'\"(\[,])){_ROOT}(?:[\w.-]+[\\/])*?(?:home\d*|Users)[\\/]+"
    r"(?P<user>[^\\/\s:'\"#]+(?: [^\\/\s]+(?=[\\/]|$))?)",
    re.IGNORECASE,
)
_WHOLE_PATH = re.compile(rf"^({_SCHEMES}){_ROOT}(?:.*[\\/])?(?=[^\\/])")
_URL = re.compile(r"\b([a-z][a-z0-9]{1,15}://)(?:[^/\s]*@)?([^\s?#]*)(?:\?\S*)?", re.IGNORECASE)
_NEXT_UPSTREAM = re.compile(rf"(?<!\+)\+(?=\w{{2,}}:|{_ROOT})")
# A folder's name may be a few words, as in `My Drive`. Cutting too much is the lesser fault.
_PATH_IN_TEXT = re.compile(
    rf"(?<![\w/\\<.)\]%-])(?<!\+\+){_ROOT}(?:(?:[\w&'-]+ ){{0,3}}[^\s\\/]+[\\/]+(?=[^\s\\/]))+"
)
# These would end an SVG file, or act on a terminal into which a command is pasted.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\ud800-\udfff\ufffe\uffff]")


def without_folders(text: str) -> str:
    """Cut absolute paths to their last part, and take passwords and queries out of URLs."""
    text = _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)
    if "/" not in text and "\\" not in text:
        return text
    parts = _NEXT_UPSTREAM.split(_HOME.sub("~", _URL.sub(r"\1\2", text)))
    return "+".join(_PATH_IN_TEXT.sub(_cut, _WHOLE_PATH.sub(r"\1", part)) for part in parts)


def _cut(folders: re.Match[str]) -> str:
    """A word may end in a vowel sign or an accent, which `re` does not count as a letter."""
    start = folders.start()
    is_in_word = start > 0 and unicodedata.category(folders.string[start - 1]).startswith("M")
    return folders[0] if is_in_word else ""


def corpus_name(result: Result) -> str:
    """A manifest takes its folder's name, which for a home folder is the user's."""
    sources = (str(result["config"].get(key)) for key in ("data", "speech"))
    users = {home["user"] for source in sources if (home := _HOME.search(source))}
    names = result["data"]["name"].split("+")
    return without_folders("+".join("home" if name in users else name for name in names))
