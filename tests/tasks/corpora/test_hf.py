import io
import json
import shutil
import sys
from datetime import timedelta
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from helpers import tone
from huggingface_hub.utils import httpx

from lidbench import UserError
from lidbench._utils.files import home
from lidbench.tasks import audio
from lidbench.tasks.corpora import open_corpus, prepare


@pytest.fixture(autouse=True)
def offline_without_torchcodec(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torchcodec", None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")


def encoded(seed, suffix="wav"):
    file = io.BytesIO()
    soundfile.write(file, tone(440, 0.1, seed=seed), 16_000, format=suffix)
    return {"bytes": file.getvalue(), "path": f"../clip.{suffix}"}


def dataset(**columns):
    size = len(next(iter(columns.values())))
    columns = {"audio": [encoded(n, ("wav", "flac")[n % 2]) for n in range(size)]} | columns
    return datasets.Dataset(pa.table(columns)).cast_column("audio", datasets.Audio())


def write_parquet(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        data.data.table.replace_schema_metadata(data.features.arrow_schema.metadata), path
    )
    return path


def test_parquet_of_wav_and_flac_bytes_is_written_out_once(source):
    file = write_parquet(source / "songs.parquet", dataset(lang=["de", "en"], start=[7.5, 9]))
    corpus = open_corpus(str(file))
    assert corpus.name == "songs"
    assert corpus.clips.select("language", "split", "start", "start_").rows() == [
        ("deu", None, None, "7.5"),
        ("eng", None, None, "9.0"),
    ]
    paths = [Path(path) for path in corpus.clips["path"]]
    for seed, path in enumerate(paths):
        assert path.is_relative_to(home())
        np.testing.assert_allclose(audio.read(path), tone(440, 0.1, seed=seed), atol=1e-4)

    written = paths[0].stat().st_mtime_ns
    paths[1].unlink()
    assert open_corpus(f"hf:{file}").clips.equals(corpus.clips)
    assert (paths[0].stat().st_mtime_ns, paths[1].exists()) == (written, True)
    write_parquet(file, dataset(lang=["fr"]))
    assert open_corpus(str(file)).clips["language"].to_list() == ["fra"]


def test_parquet_shards_splits_and_configs(source):
    for config in ("de", "fr", "it"):
        for name in ("train-00000-of-00002", "train-00001-of-00002", "validation", "noisy/0000"):
            write_parquet(source / config / f"{name}.parquet", dataset(id=[1]))
    clips = open_corpus(f"hf:{source}:fr, de").clips
    assert clips.select("language", "split").rows() == [
        (language, split)
        for language in ("deu", "fra")
        for split in ("noisy", "train", "train", "dev")
    ]
    assert clips["id"].is_unique().all()
    assert len(open_corpus(str(source)).clips) == 12
    with pytest.raises(UserError, match=r"Unknown config .* 'es'"):
        open_corpus(f"hf:{source}:es")


def test_saved_dataset_with_class_labels_and_gaps(source):
    rows = dataset(audio=[encoded(0), None, encoded(1)], label=[1, 0, -1], client_id=list("abc"))
    rows = rows.cast_column("label", datasets.ClassLabel(names=["English", "German"]))
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk(source)
    before = sorted(source.rglob("*"))
    corpus = open_corpus(str(source))
    assert corpus.clips.select("language", "split", "speaker").rows() == [
        ("deu", "train", "a"),
        ("deu", "test", "a"),
    ]
    assert corpus.excluded == {"rows with no audio": 1, "rows with no language": 1}
    assert sorted(source.rglob("*")) == before


def test_decoded_arrays_and_paths_as_audio(source, put):
    samples = {"array": [0.0, 0.5, -0.25], "sampling_rate": 16_000}
    pq.write_table(pa.table({"audio": [samples], "language": ["de"]}), source / "a.parquet")
    path = open_corpus(str(source / "a.parquet")).clips["path"].item()
    assert audio.read(path).tolist() == samples["array"]
    beside = dataset(audio=[{"bytes": None, "path": "x.wav"}], language=["de"])
    clips = open_corpus(str(write_parquet(source / "b.parquet", beside))).clips
    assert clips["path"].item() == str(source / "x.wav")


def test_a_hub_dataset_is_reused_once_the_hub_is_gone(monkeypatch, source):
    """`load_dataset` itself runs, on a repository in a folder."""
    configs = []
    for config in ("de_de", "cmn_hans_cn"):
        for split in ("train", "validation", "test"):
            rows = dataset(id=[5, 5], language=["?", "?"], raw_transcription=["A.", "B."])
            write_parquet(source / config / f"{split}-00000-of-00001.parquet", rows)
        configs.append({"config_name": config, "data_dir": config})
    (source / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: load(str(source), config))
    with pytest.raises(UserError, match="cmn_hans_cn"):
        open_corpus("hf:google/fleurs")
    corpus = open_corpus("hf:google/fleurs:de_de,cmn_hans_cn")
    assert (corpus.name, corpus.official) == ("fleurs", True)
    assert corpus.clips.select("language", "split", "text").rows() == [
        (language, split, text)
        for language in ("cmn", "deu")
        for split in ("train", "dev", "test")
        for text in ("A.", "B.")
    ]
    shutil.rmtree(source)
    assert open_corpus("hf:google/fleurs:cmn_hans_cn,de_de").clips.equals(corpus.clips)


def test_ml_superb_2_splits_and_corrections(source, tmp_path):
    splits = {
        "train": {"cv_org_jpn_000001": "org_jpn", "fleurs_nob_000001": "nob", "x": "lga "},
        "dev": {"googlei18n-tts_ory_000001": "ory", "NST_nor_000001": "nor"},
        "dev_dialect": {"ms_speech_tam_1": "hin", "sada_1": "arb"},
    }
    for split, rows in splits.items():
        texts = [f"[{language.strip()}] [a] b" for language in rows.values()]
        data = dataset(id=list(rows), language=list(rows.values()), text=texts)
        write_parquet(source / f"data/{split}-00000-of-00001.parquet", data)
    for opened in (source, prepare("ml-superb2", str(source), tmp_path / "out")):
        corpus = open_corpus(str(opened))
        assert (corpus.name, corpus.official) == ("ml-superb2", True)
        assert corpus.clips.select("split", "language", "source").rows() == [
            ("test", "ori", "googlei18n-tts"),
            ("test_dialect", "tam", "ms_speech"),
            ("test_dialect", "ara", None),
            ("train", "jpn", "cv"),
            ("train", "lug", None),
        ]
        assert set(corpus.clips["text"]) == {"[a] b"}
        assert list(corpus.excluded.values()) == [2]


def test_faults_are_named(source, put):
    with pytest.raises(UserError, match=r"no 'language' column.*accent.*columns\.language="):
        open_corpus(str(write_parquet(source / "a.parquet", dataset(accent=["x"]))))
    with pytest.raises(UserError, match=r"Cannot read .* as Parquet"):
        open_corpus(str(put("b.parquet", "version https://git-lfs")))
    with pytest.raises(UserError, match="hf:org/name"):
        open_corpus("hf:")
    with pytest.raises(UserError, match="Cannot load the dataset org/absent"):
        open_corpus("hf:org/absent")


def test_durations_stereo_arrays_and_whole_number_samples(source):
    stereo = {"array": [[0.5] * 9, [0.0] * 9], "sampling_rate": 16_000}
    whole = {"array": [8192] * 9, "sampling_rate": 16_000}
    for name, samples in (("stereo", stereo), ("whole", whole)):
        columns = {"audio": [samples], "language": ["de"], "pause": [timedelta(seconds=1.5)]}
        pq.write_table(pa.table(columns), file := source / f"{name}.parquet")
        path, pause = open_corpus(str(file)).clips.select("path", "pause").row(0)
        assert (audio.read(path).tolist(), pause) == ([0.25] * 9, "1.5")


def test_a_damaged_list_of_rows_is_made_again(source):
    file = str(write_parquet(source / "a.parquet", dataset(language=["de"])))
    before = open_corpus(file).clips
    (index,) = home().rglob("datasets/*.parquet")
    index.write_bytes(index.read_bytes()[:50])
    assert open_corpus(file).clips.equals(before)


def test_a_newer_kind_of_column_and_a_broken_download_are_explained(source, monkeypatch):
    newer = {"huggingface": json.dumps({"info": {"features": {"x": {"_type": "Hologram"}}}})}
    table = pa.table({"audio": [encoded(0)], "language": ["de"], "x": [1]}, metadata=newer)
    pq.write_table(table, source / "a.parquet")
    with pytest.raises(UserError, match="upgrade datasets"):
        open_corpus(str(source / "a.parquet"))

    def breaking_off(*_):
        raise httpx.RemoteProtocolError("peer closed connection")

    monkeypatch.setattr(datasets, "load_dataset", breaking_off)
    with pytest.raises(UserError, match="peer closed connection"):
        open_corpus("hf:org/name")
