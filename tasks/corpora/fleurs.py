"""FLEURS: a folder per language, with headerless lists and audio in archives, or with Parquet."""

import re
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from ... import UserError
from ..._utils.files import atomic, digest
from ..._utils.progress import say
from ..manifest.corpus import Listing
from . import hf_rows
from .common import Row, file_stamp, folders_containing, make_listing, numbered_lines, subfolders

LAYOUT = "<language>/{train,dev,test}.tsv and <language>/audio/, or its Parquet files"
SPLITS = ("train", "dev", "test")
_PARQUET_COLUMNS = {"path", "audio", "raw_transcription", "gender", "lang_group_id"}
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_GENDERS = {"0": "male", "1": "female", "2": "other"}
ARCHIVE_ERRORS = (tarfile.TarError, zlib.error, EOFError)
_CONFIGS = """
    af_za am_et ar_eg as_in ast_es az_az be_by bg_bg bn_in bs_ba ca_es ceb_ph ckb_iq cmn_hans_cn
    cs_cz cy_gb da_dk de_de el_gr en_us es_419 et_ee fa_ir ff_sn fi_fi fil_ph fr_fr ga_ie gl_es
    gu_in ha_ng he_il hi_in hr_hr hu_hu hy_am id_id ig_ng is_is it_it ja_jp jv_id ka_ge kam_ke
    kea_cv kk_kz km_kh kn_in ko_kr ky_kg lb_lu lg_ug ln_cd lo_la lt_lt luo_ke lv_lv mi_nz mk_mk
    ml_in mn_mn mr_in ms_my mt_mt my_mm nb_no ne_np nl_nl nso_za ny_mw oc_fr om_et or_in pa_in
    pl_pl ps_af pt_br ro_ro ru_ru sd_in sk_sk sl_si sn_zw so_so sr_rs sv_se sw_ke ta_in te_in
    tg_tj th_th tr_tr uk_ua umb_ao ur_pk uz_uz vi_vn wo_sn xh_za yo_ng yue_hant_hk zu_za
"""
CONFIGS = tuple(_CONFIGS.split())


def language_of(config: str) -> str:
    """`pt` for `pt_br`: FLEURS has one variety of each language."""
    return config.partition("_")[0]


def fits(folder: Path) -> bool:
    return bool(_config_folders(folder) or _parquet_files(folder))


def read(folder: Path, files: Path) -> Listing:
    """Each split of each language comes from its list if that has audio, else from Parquet."""
    parts: dict[tuple[str, int], list[Row]] = {}
    parquet, num_without_audio = _parquet_files(folder), 0
    for config in _config_folders(folder):
        for split in SPLITS:
            if not (config / f"{split}.tsv").is_file():
                continue
            listed, key = (
                read_list(config / f"{split}.tsv", folder),
                (config.name, SPLITS.index(split)),
            )
            if audio := _audio_folder(config, split, listed, files):
                parts[key] = [row | {"path": str(audio / name)} for name, row in listed.items()]
            elif key not in parquet:
                num_without_audio += len(listed)
    for key in sorted(parquet.keys() - parts.keys()):
        split = SPLITS[key[1]]
        parts[key] = [row for path in parquet[key] for row in _parquet_rows(path, split, files)]
    rows = [row for key in sorted(parts) for row in parts[key]]
    excluded = {"utterances of splits whose audio is not on disk": num_without_audio}
    return make_listing("fleurs", rows, folder, official=True, excluded=excluded)


def read_list(path: Path, root: Path) -> dict[str, Row]:
    """The rows of `<config>/<split>.tsv` by audio file name, as yet without a path."""
    config, rows = path.parent.name, {}
    for origin, line in numbered_lines(path, root):
        cells = _cells(line)
        if len(cells) < 6 or not cells[1].endswith(".wav") or "/" in cells[1]:
            raise UserError(
                f"{root}: {origin} is not a FLEURS row (seven cells between tabs, the second "
                "a .wav name). Download the list again."
            )
        gender = cells[-1].lower() if cells[-1].isalpha() else None
        rows[cells[1]] = _row(config, path.stem, cells[1], cells[2], gender) | {"origin": origin}
    return rows


def _cells(line: str) -> list[str]:
    """Quotes are text, except those that a spreadsheet has put round a cell when saving it."""
    cells = [cell.strip() for cell in line.strip().split("\t")]
    are_all_quoted = all(map(_QUOTED.fullmatch, cells))
    return [
        cell[1:-1].replace('""', '"')
        if are_all_quoted or ('""' in cell and _QUOTED.fullmatch(cell))
        else cell
        for cell in cells
    ]


def _row(config: str, split: str, name: str, text: str, gender: str | None) -> Row:
    return {
        "id": f"{config}/{name.removesuffix('.wav')}",
        "language": language_of(config),
        "split": split,
        "text": text,
        "variety": config,
        "gender": gender,
    }


def _parquet_files(root: Path) -> dict[tuple[str, int], list[Path]]:
    """By language and the split's place in `SPLITS`."""
    folders = (f for depth in range(3) for f in subfolders(root, depth) if f.name in CONFIGS)
    found = {}
    for folder in folders:
        for number, pattern in enumerate(("train*", "validation*", "test*")):
            paths = sorted(folder.glob(f"{pattern}.parquet"))
            if paths and _has_columns(paths[0]):
                found[folder.name, number] = paths
    return found


def _has_columns(parquet: Path) -> bool:
    with suppress(pa.ArrowException):
        return set(pq.read_schema(parquet).names) >= _PARQUET_COLUMNS
    return True  # the damage is named if the file is needed


def _parquet_rows(path: Path, split: str, files: Path) -> Iterator[Row]:
    config = path.parent.name
    for number, row in enumerate(hf_rows.read_rows(path, [], files).iter_rows(named=True), 1):
        name = Path(row["path"] or f"{path.stem}-{number}").name
        gender = _GENDERS.get(row["gender"], row["gender"])
        place = {"path": row[hf_rows.AUDIO], "origin": f"{config}/{path.name} row {number}"}
        yield _row(config, split, name, row["raw_transcription"], gender) | place


def unpack(archive: IO[bytes], names: set[str], folder: Path) -> Iterator[Path]:
    """Extract the members with these names and yield their paths, reading only as far as asked."""
    with tarfile.open(fileobj=archive, mode="r|gz") as members:
        for member in members:
            path = folder / member.name.rpartition("/")[2]
            if member.isfile() and path.name in names and (content := members.extractfile(member)):
                if not path.exists():
                    with atomic(path) as scratch, scratch.open("wb") as file:
                        shutil.copyfileobj(content, file)
                yield path


def _config_folders(root: Path) -> list[Path]:
    folders = folders_containing(root, [f"{split}.tsv" for split in SPLITS], max_depth=2)
    return [folder for folder in folders if folder.name in CONFIGS]


def _audio_folder(config: Path, split: str, listed: dict[str, Row], files: Path) -> Path | None:
    unpacked = (config / "audio" / split, config / split)
    archive = config / "audio" / f"{split}.tar.gz"
    if (folder := next(filter(Path.is_dir, unpacked), None)) or not archive.is_file():
        return folder
    folder = files / "fleurs" / digest(file_stamp(archive))
    if missing := {name for name in listed if not (folder / name).exists()}:
        say(f"Unpacking {archive}")
        try:
            with archive.open("rb") as file:
                missing -= {path.name for path in unpack(file, missing, folder)}
        except ARCHIVE_ERRORS as error:
            raise UserError(f"{archive} is damaged ({error}). Download it again.") from error
    if missing:
        raise UserError.listing(f"{archive} lacks", sorted(missing), "Download it again.")
    return folder
