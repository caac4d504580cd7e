import io
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from huggingface_hub import constants

from lidbench import UserError
from lidbench.tasks.corpora import fetch, fleurs, fleurs_fetch, open_corpus
from lidbench.tasks.manifest import labels

CLIP_MINUTES = 4
NUM_CLIPS = {"train": 17, "dev": 3, "test": 4}


def published(config):
    """A language's files as the Hub holds them; archives are in another order than the lists."""
    files, rng = {}, np.random.default_rng(0)
    for split, size in NUM_CLIPS.items():
        names = [f"{split}{number}.wav" for number in range(size)]
        rows = [f'7\t{name}\t"Raw text\traw text\tr a w |\t16000\tFEMALE\n' for name in names]
        files[f"data/{config}/{split}.tsv"] = "".join(rows).encode()
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as members:
            for name in ["unlisted.wav", *reversed(names)]:
                wav = io.BytesIO()
                soundfile.write(wav, rng.uniform(-1, 1, CLIP_MINUTES * 60 * 40), 40, format="WAV")
                member = tarfile.TarInfo(f"{split}/{name}")
                member.size = wav.tell()
                members.addfile(member, io.BytesIO(wav.getvalue()))
        files[f"data/{config}/audio/{split}.tar.gz"] = archive.getvalue()
    return files


@pytest.mark.parametrize("unpacked", [False, True])
def test_a_local_copy_with_archives_or_folders(source, unpacked):
    for name, content in (published("cmn_hans_cn") | published("pt_br")).items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(content)
        if unpacked and name.endswith(".gz"):
            with tarfile.open(source / name) as archive:
                archive.extractall((source / name).parent, filter="data")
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


@pytest.fixture
def hub(server, monkeypatch):
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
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
    assert ids(small, "train") == ["de_de/train16", "de_de/train15", "de_de/train14"]
    assert (len(ids(large, "train")), ids(large, "train")[:3]) == (15, ids(small, "train"))
    assert [len(ids(small, split)) for split in ("dev", "test")] == [2, 3]
    assert all(ids(small, split) == ids(large, split) for split in ("dev", "test"))
    assert open_corpus(str(small)).excluded == {"utterances beyond the fetched minutes": 32}

    first = small.read_bytes()
    hub.requests.clear()
    assert fetch("fleurs-10min", ["de", "Czech"]).read_bytes() == first
    assert not hub.requests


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
    assert len(soundfile.read(clips.filter(language="deu")["path"][7])[0]) == 240 * 40
    assert {soundfile.info(path).frames for path in clips["path"]} == {240 * 40}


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
