"""FLEURS: a folder per language, with headerless lists and audio that may still be in archives."""

import shutil
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ... import UserError
from ..._utils.files import atomic, digest
from ..._utils.progress import say
from ..manifest.corpus import Listing
from .common import Row, file_stamp, folders_containing, make_corpus, numbered_lines

LAYOUT = "<language>/{train,dev,test}.tsv and <language>/audio/"
SPLITS = ("train", "dev", "test")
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
    return bool(_config_folders(folder))


def read(folder: Path, files: Path) -> Listing:
    rows, num_without_audio = [], 0
    for config in _config_folders(folder):
        for split in SPLITS:
            if not (config / f"{split}.tsv").is_file():
                continue
            listed = read_list(config / f"{split}.tsv", folder)
            if audio := _audio_folder(config, split, listed, files):
                rows += [row | {"path": str(audio / name)} for name, row in listed.items()]
            else:
                num_without_audio += len(listed)
    excluded = {"utterances of splits whose audio is not on disk": num_without_audio}
    return make_corpus("fleurs", rows, folder, official=True, excluded=excluded)


def read_list(path: Path, root: Path) -> dict[str, Row]:
    """The rows of `<config>/<split>.tsv` by audio file name, as yet without a path."""
    config, rows = path.parent.name, {}
    for origin, line in numbered_lines(path, root):
        cells = line.strip().split("\t")  # quotes are text
        if len(cells) < 6 or not cells[1].endswith(".wav") or "/" in cells[1]:
            raise UserError(
                f"{root}: {origin} is not a FLEURS row (seven cells between tabs, the second "
                "a .wav name). Download the list again."
            )
        rows[cells[1]] = {
            "id": f"{config}/{cells[1].removesuffix('.wav')}",
            "language": language_of(config),
            "split": path.stem,
            "text": cells[2],
            "variety": config,
            "gender": cells[-1].lower() if cells[-1].isalpha() else None,
            "origin": origin,
        }
    return rows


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
