import av
import numpy as np
import pytest
from helpers import tone, toy_rows, write_audio, write_rows

from lidbench import UserError
from lidbench.tasks import audio
from lidbench.tasks.audio import decoders
from lidbench.tasks.audio.index import index_audio, index_usable_audio
from lidbench.tasks.manifest.reader import read_manifest


def sweep(rate, seconds=4.0):
    """Band-limited and never repeating, so that a shift in time shows."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * (100 * time + 100 * time**2))).astype(np.float32)


def write_with_ffmpeg(path, wave, rate, codec):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(wave[None], format="flt", layout="mono")
        frame.rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


def write(folder, name, rate):
    codec = {"m4a": "aac", "webm": "libopus"}.get(name.rpartition(".")[2])
    if codec:
        return write_with_ffmpeg(folder / name, sweep(rate), rate, codec)
    options = {"format": "OGG", "subtype": "OPUS"} if name.endswith("opus") else {}
    return write_audio(folder / name, sweep(rate), rate, **options)


FILES = [
    *(("a.wav", rate) for rate in (8000, 16_000, 22_050, 44_100, 48_000, 96_000)),
    *((name, 44_100) for name in ("día 一.flac", "a.mp3", "a.ogg", "a.m4a")),
    *((name, 48_000) for name in ("a.opus", "a.webm")),
]


@pytest.mark.parametrize(("name", "rate"), FILES)
def test_every_format_and_rate_gives_the_same_signal(name, rate, tmp_path):
    path, expected = write(tmp_path, name, rate), sweep(16_000)
    wave = audio.read(path)
    assert wave.dtype == np.float32
    assert abs(len(wave) - len(expected)) <= (400 if name[-3:] in ("m4a", "ebm") else 1)
    assert abs(audio.inspect(path).num_samples - len(wave)) <= 1
    assert np.corrcoef(wave[: len(expected) - 1], expected[:-1])[0, 1] > 0.99


@pytest.mark.parametrize(("name", "rate"), FILES)
def test_a_span_is_a_slice_of_the_whole(name, rate, tmp_path):
    path = write(tmp_path, name, rate)
    whole, generator = audio.read(path), np.random.default_rng(0)
    for start in generator.integers(0, len(whole) - 8000, 4):
        span = audio.read(path, start, start + 8000)
        if name.endswith("webm"):  # its timestamps are whole milliseconds
            lags = np.correlate(whole[max(0, start - 16) : start + 8016], span, "valid")
            assert lags.max() > 0.98 * (span**2).sum()
        else:
            np.testing.assert_allclose(span, whole[start : start + 8000], atol=0.03)


@pytest.mark.parametrize("channels", [2, 6])
def test_equal_channels_are_the_mono_file(channels, tmp_path):
    wave = tone(440, 0.5)
    mono = write_audio(tmp_path / "mono.wav", wave)
    many = write_audio(tmp_path / "many.wav", np.tile(wave[:, None], channels))
    np.testing.assert_allclose(audio.read(many), audio.read(mono), atol=1e-6)
    assert audio.inspect(many) == audio.inspect(mono)


def test_a_span_decodes_little_more_than_itself(tmp_path, monkeypatch):
    path, decoded = write_audio(tmp_path / "long.flac", sweep(44_100, 60), 44_100), []
    mono = decoders._mono
    monkeypatch.setattr(
        decoders, "_mono", lambda block: decoded.append(block.shape[1]) or mono(block)
    )
    audio.read(path, 40 * 16_000, 43 * 16_000)
    assert sum(decoded) < 4 * 44_100


def test_all_faulty_files_are_listed_with_their_lines(tmp_path):
    rows = toy_rows(tmp_path, sizes=[("train", 3)])
    paths = [tmp_path / row["path"] for row in rows]
    paths[0].unlink()
    paths[1].write_text("not audio")
    write_audio(paths[2], np.zeros(0))
    paths[3].write_bytes(paths[3].read_bytes()[:5000])
    write_audio(paths[4], np.array([0.1, np.nan] * 500), subtype="FLOAT")
    paths[5].write_bytes(b"")
    clips = read_manifest(write_rows(tmp_path / "m.csv", rows)).clips
    usable, bad = index_usable_audio(clips, tmp_path / "cache")
    listed = [f"{origin}: {fault}" for origin, fault in bad.select("origin", "fault").rows()]
    faults = ["no such file", "decoded", "no samples", "cut short", "NaN", "empty"]
    assert len(usable) == len(rows) - len(faults)
    assert len(listed) == len(faults)
    for number, (line, path, fault) in enumerate(zip(listed, paths, faults, strict=False), 2):
        assert f"m.csv line {number}: {path}" in line
        assert fault in line


def test_an_mp3_that_states_no_length_is_read_whole(tmp_path):
    loud = np.random.default_rng(0).normal(0, 0.2, 44_100)
    for wave in (np.r_[loud, np.zeros(8 * 44_100)], np.r_[np.zeros(44_100), np.tile(loud, 8)]):
        path = write_audio(
            tmp_path / "a.mp3", wave, 44_100, bitrate_mode="VARIABLE", compression_level=0.5
        )
        path.write_bytes(path.read_bytes().replace(b"Xing", b"\0\0\0\0", 1))
        assert audio.inspect(path).num_samples == pytest.approx(9 * 16_000, abs=2000)


def test_gsm_spans_are_read_and_headerless_files_are_named(tmp_path):
    gsm = write_audio(tmp_path / "gsm.wav", sweep(8000), 8000, subtype="GSM610")
    assert np.corrcoef(audio.read(gsm, 16_000, 32_000), sweep(16_000)[16_000:32_000])[0, 1] > 0.9
    (tmp_path / "a.raw").write_bytes(bytes(4000))
    with pytest.raises(audio.AudioError, match="no audio"):
        audio.inspect(tmp_path / "a.raw")


def test_a_span_beyond_its_file_is_refused(tmp_path):
    write_audio(tmp_path / "a.wav", tone(300, 1))
    rows = [{"path": "a.wav", "language": "en", "start": 0, "end": end} for end in (1.01, 1000)]
    clips = read_manifest(write_rows(tmp_path / "m.csv", rows)).clips
    assert index_audio(clips[:1], tmp_path)["end_sample"][0] == 16_000
    with pytest.raises(UserError, match=r"line 3: the file lasts 1\.0 s"):
        index_audio(clips, tmp_path)
