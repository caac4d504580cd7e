"""Finds truncated and concatenated files, which decoders accept silently, from their headers."""

import itertools
import mmap
import re
from pathlib import Path

TRUNCATED = "it is cut short, as by an unfinished copy or download"
MIN_PLACEHOLDER_BYTES = 0x7FFF0000
"""Programs that write to a pipe cannot go back to state the size, and put 0 or at least this."""

_CONCATENATED = "it is several files joined, of which only the first would be read"
_OGG_PAGE_BYTES = 1 << 16
_OGG_PAGE = re.compile(rb"OggS\0(?P<flags>[\0-\7]).{8}(?P<stream>.{4}).{8}(?P<parts>.)", re.DOTALL)
_FLAC_HEADER = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_MP3_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0[\3\7\x0b\x0f].{4}(?P<size>.{4})", re.DOTALL)
_ID3_HEADER_BYTES, _MP3_HEADER_BYTES, _ID3V1_BYTES = 10, 64, 128
_MATROSKA, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_SLACK_BYTES = 1024


def container_fault(path: str) -> str | None:
    """What is wrong with a file that is not empty, if its container shows it."""
    with (
        Path(path).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        checks = {b"RIFF": _wav, b"OggS": _ogg, b"fLaC": _flac, b"NIST": _sphere, b"caff": _caf}
        checks[_MATROSKA] = _matroska
        return checks.get(data[:4], _mp4 if data[4:8] == b"ftyp" else _mp3)(data)


def is_mp3(path: str) -> bool:
    with Path(path).open("rb") as file:
        file.seek(_id3_bytes(file.read(_ID3_HEADER_BYTES)))
        return re.match(rb"\xff[\xe0-\xff]", file.read(2)) is not None


def bytes_after_mp3(path: str) -> int:
    """How much follows the audio that the encoder's header states; 0 without such a header."""
    with Path(path).open("rb") as file:
        start = file.seek(_id3_bytes(file.read(_ID3_HEADER_BYTES)))
        size = _mp3_bytes(file.read(_MP3_HEADER_BYTES))
    return Path(path).stat().st_size - start - size if size else 0


def _wav(data: mmap.mmap) -> str | None:
    position = 12
    while position + 8 <= len(data) and data[position : position + 4] != b"data":
        size = int.from_bytes(data[position + 4 : position + 8], "little")
        position += 8 + size + size % 2
    size = int.from_bytes(data[position + 4 : position + 8], "little")
    if not 0 < size < MIN_PLACEHOLDER_BYTES:
        return None
    end = position + 8 + size
    if end > len(data) + 1:
        return TRUNCATED
    after = data[end : end + _SLACK_BYTES].lstrip(b"\0")
    if after.startswith(b"RIFF"):
        return _CONCATENATED
    is_chunk = re.match(rb"[ -~]{4}", after) and int.from_bytes(after[4:8], "little") < len(data)
    is_padding = len(data) - end < _SLACK_BYTES or not (after or any(data[-_SLACK_BYTES:]))
    if is_chunk or is_padding or after.startswith((b"ID3", b"TAG", b"APETAGEX")):
        return None
    return "its header covers only part of its samples, as after an interrupted recording"


def _ogg(data: mmap.mmap) -> str | None:
    pages = list(_OGG_PAGE.finditer(tail := data[-_OGG_PAGE_BYTES:]))
    if not pages:
        return None
    last, num_parts = pages[-1], ord(pages[-1]["parts"])
    end = last.end() + num_parts + sum(tail[last.end() :][:num_parts])
    if end > len(tail) or tail[end:].startswith(b"O"):
        return TRUNCATED
    head = _OGG_PAGE.finditer(data[:_OGG_PAGE_BYTES])
    opening = itertools.takewhile(lambda page: ord(page["flags"]) & 2, head)
    return None if last["stream"] in {page["stream"] for page in opening} else _CONCATENATED


def _flac(data: mmap.mmap) -> str | None:
    return _CONCATENATED if _FLAC_HEADER.search(data, 4) else None


def _sphere(data: mmap.mmap) -> str | None:
    header = data[:1024]
    counts = re.findall(rb"(?:sample_count|channel_count|sample_n_bytes) -i (\d+)", header)
    if len(counts) != 3 or b"embedded-" in header:  # compressed
        return None
    size = int(counts[0]) * int(counts[1]) * int(counts[2])
    return TRUNCATED if len(header) + size > len(data) else None


def _caf(data: mmap.mmap) -> str | None:
    position = 8
    while position + 12 <= len(data):
        size = int.from_bytes(data[position + 4 : position + 12], signed=True)
        if size < 0:  # the audio runs to the end of the file
            return None
        position += 12 + size
    return TRUNCATED if position > len(data) else None


def _mp4(data: mmap.mmap) -> str | None:
    position = 0
    while position + 16 <= len(data):
        size = int.from_bytes(data[position : position + 4])
        if size == 1:
            size = int.from_bytes(data[position + 8 : position + 16])
        if position + size > len(data):  # other bytes here are a trailer, as phones add
            is_audio = data[position + 4 : position + 8] in (b"mdat", b"moov", b"moof")
            return TRUNCATED if is_audio else None
        position += size or len(data)
    return None


def _matroska(data: mmap.mmap) -> str | None:
    """The segment's size has its own width in its leading zeros, and is all ones if unknown."""
    field = data[:_SLACK_BYTES].partition(_MATROSKA_SEGMENT)[2]
    if not field:
        return None
    width = 9 - field[0].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(field[:width]) & unknown
    start = data.find(_MATROSKA_SEGMENT) + len(_MATROSKA_SEGMENT) + width
    return TRUNCATED if size != unknown and start + size > len(data) else None


def _mp3(data: mmap.mmap) -> str | None:
    """The encoder's header, where there is one, states the size with or without the tag."""
    start = _id3_bytes(data[:_ID3_HEADER_BYTES])
    size = _mp3_bytes(data[start : start + _MP3_HEADER_BYTES])
    counts_tag = len(data) - size in (0, _ID3V1_BYTES)
    return TRUNCATED if start + size > len(data) and not counts_tag else None


def _mp3_bytes(first_frame: bytes) -> int:
    header = _MP3_HEADER.search(first_frame)
    return int.from_bytes(header["size"]) if header else 0


def _id3_bytes(head: bytes) -> int:
    """The length of the ID3 tag that a file starts with; it is written in base 128."""
    if not head.startswith(b"ID3"):
        return 0
    return _ID3_HEADER_BYTES + sum(byte << 7 * n for n, byte in enumerate(reversed(head[6:])))
