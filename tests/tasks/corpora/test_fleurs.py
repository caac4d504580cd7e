import functools
import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile
from huggingface_hub import constants

from lidbench import UserError
from lidbench.tasks import corpora
from lidbench.tasks.corpora import fetch, fleurs, fleurs_fetch, open_corpus
from lidbench.tasks.manifest import labels

# Each clip stands for four minutes.
CLIP_SAMPLES, SCALE = 7680, 1 / 500
NUM_CLIPS = {"train": 17, "dev": 3, "test": 4}
FIRST_NUMBER = {"train": 10**19, "dev": 2 * 10**18, "test": 3 * 10**17}


def clip_ids(*numbers):
    return [f"de_de/{FIRST_NUMBER['train'] + number}" for number in numbers]


def encoded(wave):
    wav = io.BytesIO()
    soundfile.write(wav, wave, 16_000, "FLOAT", format="WAV")
    return wav.getvalue()


@functools.cache
def published(config, levels=()):
    """A language's files as the Hub holds them; archives are in another order than the lists.

    `levels` has the number and level of each training clip that is only steady noise.
    """
    files, rng = {}, np.random.default_rng(0)
    syllables = 0.02 * np.abs(np.sin(np.arange(CLIP_SAMPLES) / 1000))
    for split, size in NUM_CLIPS.items():
        steady = dict(levels) if split == "train" else {}
        clips = {
            f"{FIRST_NUMBER[split] + n}.wav": encoded(
                rng.normal(size=CLIP_SAMPLES) * steady.get(n, syllables)
            )
            for n in range(size)
        }
        rows = [f'7\t{name}\t"Raw text\traw text\tr a w |\t7680\tFEMALE\n' for name in clips]
        files[f"data/{config}/{split}.tsv"] = "".join(rows).encode()
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as members:
            for name, wav in [("1.wav", encoded(syllables)), *reversed(clips.items())]:
                member = tarfile.TarInfo(f"{split}/{name}")
                member.size = len(wav)
                members.addfile(member, io.BytesIO(wav))
        files[f"data/{config}/audio/{split}.tar.gz"] = archive.getvalue()
        table, parquet = [parquet_row(name, wav) for name, wav in clips.items()], io.BytesIO()
        pl.DataFrame(table).write_parquet(parquet)
        stem = f"{split.replace('dev', 'validation')}-00000-of-00001"
        files[f"parquet-data/{config}/{stem}.parquet"] = parquet.getvalue()
    return files


def parquet_row(name, wav):
    return {
        "id": 7,
        "num_samples": CLIP_SAMPLES,
        "path": f"/cache/extracted/{name}",
        "audio": {"bytes": wav, "path": name},
        "transcription": "raw text",
        "raw_transcription": '"Raw text',
        "gender": 1,
        "lang_id": 13,
        "language": "Some Language",
        "lang_group_id": 6,
    }


def write_copy(folder):
    for name, content in (published("cmn_hans_cn") | published("pt_br")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.mark.parametrize("absent", ["parquet-data", "data", "data/pt_br", "data/pt_br/audio"])
def test_a_copy_of_the_repository_is_one_corpus_in_either_form(source, absent):
    def contents():
        corpus = open_corpus(str(source))
        assert (corpus.name, corpus.official, corpus.excluded) == ("fleurs", True, {})
        wavs = [Path(path).read_bytes() for path in corpus.clips["path"]]
        return corpus.clips.drop("path", "origin").rows(), wavs

    write_copy(source)
    full = contents()
    shutil.rmtree(source / absent)
    assert len(full[0]) == 48
    assert contents() == full


@pytest.mark.parametrize("unpacked", [False, True])
def test_a_local_copy_with_archives_or_folders(source, unpacked):
    write_copy(source)
    for path in source.rglob("*.gz") if unpacked else ():
        with tarfile.open(path) as archive:
            archive.extractall(path.parent, filter="data")
    before = sorted(source.rglob("*"))
    corpus = open_corpus(str(source))
    assert (corpus.name, corpus.official, len(corpus.clips)) == ("fleurs", True, 48)
    assert set(corpus.clips.select("language", "variety", "text", "gender").rows()) == {
        ("cmn", "cmn_hans_cn", '"Raw text', "female"),
        ("por", "pt_br", '"Raw text', "female"),
    }
    assert all(Path(path).is_file() for path in corpus.clips["path"])
    assert Path(corpus.clips["path"][0]).is_relative_to(source) == unpacked
    assert sorted(source.rglob("*")) == before


def test_a_list_that_a_spreadsheet_has_saved_reads_the_same(put, source):
    rows = ['7\t1.wav\t"Oh," I say\to\to\t9\tMALE', '7\t1.wav\t"""Oh,"" I say"\to\to\t9\t MALE']
    rows.append('"7"\t"1.wav"\t"""Oh,"" I say"\t"o"\t"o"\t"9"\t"MALE"')
    for row in rows:
        read = fleurs.read_list(put("de_de/dev.tsv", row), source)["1.wav"]
        assert (read["text"], read["gender"]) == ('"Oh," I say', "male")


@pytest.fixture
def hub(server, monkeypatch):
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    for minutes in (corpora.FETCHABLE, fleurs_fetch.EVALUATION_MINUTES):
        for name in minutes:
            monkeypatch.setitem(minutes, name, minutes[name] * SCALE * 0.99)
    server.root = f"/datasets/google/fleurs/resolve/{fleurs_fetch.REVISION}/"
    for name, content in (published("cs_cz") | published("de_de")).items():
        server.files[server.root + name] = content
    return server


def ids(manifest, split):
    clips = open_corpus(str(manifest)).clips
    return clips.filter(split=split, language="deu")["id"].to_list()


def test_ten_minutes_nest_in_the_hour_and_need_no_second_download(hub):
    archive = hub.root + "data/de_de/audio/train.tar.gz"
    hub.cut[archive] = len(hub.files[archive]) // 2  # only its start is needed
    small = fetch("fleurs-10min", ["German", "cs"])
    hub.cut.clear()
    large = fetch("fleurs-1h", ["cs_cz", "deu"])
    assert ids(small, "train") == clip_ids(16, 15, 14)
    assert (len(ids(large, "train")), ids(large, "train")[:3]) == (15, ids(small, "train"))
    assert [len(ids(small, split)) for split in ("dev", "test")] == [2, 3]
    assert all(ids(small, split) == ids(large, split) for split in ("dev", "test"))
    assert open_corpus(str(small)).excluded == {"utterances beyond the fetched minutes": 32}

    first = small.read_bytes()
    hub.requests.clear()
    assert fetch("fleurs-10min", ["de", "Czech"]).read_bytes() == first
    assert not hub.requests


@pytest.mark.parametrize("was_fetched", [False, True])
def test_clips_without_sound_are_skipped_and_counted(hub, tmp_path, was_fetched):
    for name, content in published("de_de", ((16, 2e-5), (14, 3e-3))).items():
        hub.files[hub.root + name] = content
    if was_fetched:  # by a version that counted every clip
        fetch("fleurs-10min", ["cs", "de"], tmp_path / "out")
        (order,) = (tmp_path / "out").rglob("de_de/train.json")
        order.write_text(json.dumps(dict.fromkeys(list(json.loads(order.read_text()))[:3], 0.48)))
    small = fetch("fleurs-10min", ["cs", "de"], tmp_path / "out")
    assert ids(small, "train") == clip_ids(15, 13, 12)
    assert open_corpus(str(small)).excluded == {
        "utterances beyond the fetched minutes": 30,
        "clips without sound": 2,
    }
    assert ids(fetch("fleurs-1h", ["cs", "de"]), "train") == clip_ids(15, *range(13, -1, -1))


def test_a_broken_download_continues(hub, tmp_path):
    archive = hub.root + "data/de_de/audio/train.tar.gz"
    hub.cut[archive] = len(hub.files[archive]) // 2
    out = tmp_path / "out"
    with pytest.raises(UserError, match="repeat the command"):
        fetch("fleurs-1h", ["cs", "de"], out)
    assert not (out / "manifest.csv").exists()
    hub.cut.clear()
    hub.requests.clear()
    fetch("fleurs-1h", ["cs", "de"], out)
    assert not any("cs_cz" in request for request in hub.requests)
    clips = open_corpus(str(out.rename(tmp_path / "moved"))).clips
    assert len(clips) == 40
    assert len(soundfile.read(clips.filter(language="deu")["path"][7])[0]) == CLIP_SAMPLES
    assert {soundfile.info(path).frames for path in clips["path"]} == {CLIP_SAMPLES}


def test_fetch_faults_are_named(hub):
    with pytest.raises(UserError, match="Did you mean: fleurs-1h"):
        fetch("fleurs-2h")
    with pytest.raises(UserError, match="Unknown FLEURS language 'Klingon'"):
        fetch("fleurs-1h", ["Klingon"])
    with pytest.raises(UserError, match="404"):
        fetch("fleurs-1h", ["fr"])
    good, hub.files[hub.root + "data/de_de/train.tsv"] = dict(hub.files), b"<html>Sign in</html>"
    with pytest.raises(UserError, match="not a FLEURS row"):
        fetch("fleurs-10min", ["de"])
    hub.files.update(good)
    assert fetch("fleurs-10min", ["de"]).exists()


def test_every_fleurs_language_has_its_own_code():
    codes = {labels.standard(fleurs.language_of(config)) for config in fleurs.CONFIGS}
    assert len(codes - {None}) == len(fleurs.CONFIGS) == 102
    assert fleurs_fetch.configs_of(fleurs.CONFIGS) == sorted(fleurs.CONFIGS)
    assert len(set(fleurs_fetch.configs_of([])) & set(fleurs.CONFIGS)) == 12
