"""ML-SUPERB, version 1: its own 10-minute and 1-hour lists, with the folder names as labels."""

import re
from collections import Counter
from pathlib import Path

from ... import UserError
from ..._utils.progress import progress
from ..manifest.corpus import Listing
from .common import Row, folders_containing, length_seconds, make_listing, numbered_lines

LAYOUT = "<source>/<language>/transcript_10min_train.txt, three more such lists, and wav/"
_LISTS = {
    "transcript_10min_train.txt": ("train", "10min"),
    "transcript_1h_train.txt": ("train", "1h"),
    "transcript_10min_dev.txt": ("dev", None),
    "transcript_10min_test.txt": ("test", None),
}
_MAX_SECONDS = 20

# The protocol's five training utterances of each few-shot language, as id prefix: numbers.
_FEW_SHOT = {
    "bos": {"fleurs": (67, 78, 80, 88, 90)},
    "ceb": {"fleurs": (54, 64, 69, 71, 80)},
    "dan": {"NST": (7, 72), "cv": (158,), "fleurs": (58, 71)},
    "epo": {"cv": (6, 39, 63, 66, 76)},
    "frr": {"cv": (23, 86, 95, 102, 104)},
    "ful": {"fleurs": (55, 59, 67, 76, 81)},
    "kaz": {"cv": (80, 97, 111), "fleurs": (36, 66)},
    "kea": {"fleurs": (52, 70, 78, 83, 85)},
    "lit": {"cv": (26, 105), "fleurs": (97,), "mls": (40,), "voxpopuli": (1707,)},
    "luo": {"fleurs": (56, 62, 67, 73, 77)},
    "srp": {"cv": (78, 145), "fleurs": (68, 93, 105)},
    "sun": {"googlei18n-asr": (1, 7, 41, 99, 106)},
    "tok": {"cv": (4, 11, 30, 84, 101)},
    "tos": {"mexico-el": (6, 122, 152, 496, 563)},
    "tsn": {"googlei18n-tts": (26, 44, 108), "nchlt": (1, 32)},
    "tso": {"nchlt": (35, 40, 89, 104, 125)},
    "tur": {"cv": (95, 101), "fleurs": (60, 69, 95)},
    "umb": {"fleurs": (28, 29, 33, 40, 47)},
    "vie": {"cv": (105, 128), "fleurs": (67, 68, 77)},
    "zul": {"fleurs": (49, 57), "nchlt": (27, 90, 104)},
}
FEW_SHOT_IDS = {
    language: {f"{prefix}_{language}_{n:06}" for prefix, numbers in shots.items() for n in numbers}
    for language, shots in _FEW_SHOT.items()
}


def fits(folder: Path) -> bool:
    return bool(_language_folders(folder))


def read(folder: Path, files: Path) -> Listing:
    languages = _language_folders(folder)
    releases = sorted({language.parents[1].name for language in languages})
    if len(releases) > 1:
        raise UserError(f"{folder} holds several releases: {', '.join(releases)}. Name one.")
    rows: list[Row] = []
    excluded: Counter[str] = Counter()
    with progress("Reading ML-SUPERB", len(languages)) as advance:
        for language in languages:
            for row in _read_lists(language, folder, excluded):
                if reason := _exclusion_reason(row):
                    excluded[reason] += 1
                else:
                    rows.append(row)
            advance(1)
    return make_listing("ml-superb", rows, folder, official=True, excluded=excluded)


def _language_folders(root: Path) -> list[Path]:
    return folders_containing(root, _LISTS, max_depth=3)


def _read_lists(folder: Path, root: Path, excluded: Counter[str]) -> list[Row]:
    """One row for each utterance and split; a training row names the tracks that list it."""
    rows: dict[tuple[str, str], Row] = {}
    for name, (split, track) in _LISTS.items():
        if split == "test" and folder.name in FEW_SHOT_IDS:
            split = "test_few_shot"
        lines = list(numbered_lines(folder / name, root))
        excluded["empty lists"] += not lines
        for origin, line in lines:
            fields = line.split(maxsplit=2)
            if re.search(r'[,;"`]', fields[0]):
                raise UserError(
                    f"{root}: {origin} is not 'id original-id transcript' with tabs or spaces "
                    "between them. Restore the list."
                )
            if len(fields) < 3:
                excluded["list lines with no transcript"] += 1
                continue
            new = {
                "id": fields[0],
                "path": f"{folder}/wav/{fields[0]}.wav",
                "language": folder.name,
                "split": split,
                "source": folder.parent.name,
                "text": fields[2],
                "track": track,
                "origin": origin,
            }
            row = rows.setdefault((split, fields[0]), new)
            if row["track"] != track:
                row["track"] = "10min 1h"
    return list(rows.values())


def _exclusion_reason(row: Row) -> str | None:
    shots = FEW_SHOT_IDS.get(row["language"])
    if row["split"] == "train" and shots and row["id"] not in shots:
        return "training utterances of few-shot languages beyond their five"
    if row["split"] in ("train", "dev") and length_seconds(row["path"]) > _MAX_SECONDS:
        return f"{row['split']} utterances over {_MAX_SECONDS} s"
    return None
