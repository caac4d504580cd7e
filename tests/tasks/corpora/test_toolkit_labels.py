"""Channels and labels reach each clip, in whichever form Kaldi, Lhotse or WebDataset has them."""

import gzip
import io
import json
import tarfile

import numpy as np
import pytest
from helpers import tone, write_audio

from lidbench import UserError
from lidbench.tasks import audio
from lidbench.tasks.corpora import open_corpus

LEFT, RIGHT, THIRD = (tone(hertz, 1, seed=hertz) for hertz in (300, 700, 1100))
MIX = (LEFT + RIGHT) / 2


@pytest.fixture
def kaldi(put, source):
    write_audio(source / "call.wav", np.stack([LEFT, RIGHT], axis=1))

    def read(**tables):
        for name, text in tables.items():
            put("wav.scp" if name == "scp" else name, text.replace("; ", "\n"))
        return open_corpus(str(source))

    return read


def assert_heard(corpus, *waves):
    for path, wave in zip(corpus.clips["path"], waves, strict=True):
        np.testing.assert_allclose(audio.read(path), wave, atol=1e-4)


@pytest.mark.parametrize(
    ("command", "wave"),
    [
        ("sph2pipe -f wav -p -c 2 call.wav", RIGHT),
        ("sph2pipe -c1 call.wav | sox -t wav - -r 16000 -c 1 -t wav -", LEFT),
        ("sox call.wav -c 1 -t wav - remix 2 rate 8000", RIGHT),
        ("flac -cds call.wav | sox -t wav - -t wav - remix 2", RIGHT),
        ("sox call.wav -t wav - remix -", MIX),
        ("sox call.wav -c 2 -t wav -", MIX),
        ("ffmpeg -i call.wav -map_channel 0.0.0 -f wav -", LEFT),
        ("ffmpeg -i call.wav -af 'pan=mono|c0=c1' -ac 1 -f wav -", RIGHT),
        ('ffmpeg -i call.wav -filter:a "pan=1c|c0=FR" -f wav -', RIGHT),
        ("ffmpeg -i call.wav -af channelmap=1 -f wav -", RIGHT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_kaldi_command_picks_its_channel(kaldi, command, wave):
    assert_heard(kaldi(scp=f"a {command} |", utt2lang="a en"), wave)


def test_the_fifth_field_of_segments_is_the_channel(kaldi):
    segments = "a r 0 1 1; b r 0 1 0; c r 0 1"
    assert_heard(kaldi(scp="r call.wav", segments=segments, utt2lang="r en"), RIGHT, LEFT, MIX)


@pytest.mark.parametrize(
    ("table", "waves"),
    [
        ("a call A; b call B", (LEFT, RIGHT)),
        ("a call 2; b call 1", (RIGHT, LEFT)),
        ("a call 0; b call 1", (LEFT, RIGHT)),
        ("a a A; b b A", (LEFT, LEFT)),
        ("a a 1; b b 1", (LEFT, LEFT)),
    ],
)
def test_reco2file_and_channel_picks_the_channel(kaldi, table, waves):
    tables = {"scp": "a call.wav; b call.wav", "utt2lang": "a en; b fr"}
    assert_heard(kaldi(**tables, reco2file_and_channel=table), *waves)


@pytest.mark.parametrize("channel", ["A", "B", "mono"])
def test_a_file_with_one_channel_offers_no_choice(kaldi, source, channel):
    path = write_audio(source / "a.wav", LEFT)
    corpus = kaldi(scp="a a.wav", utt2lang="a en", reco2file_and_channel=f"a a {channel}")
    assert corpus.clips["path"].to_list() == [str(path)]


SEGMENTED = {"scp": "r1 a.wav; r2 b.wav", "segments": "a r1 0 1; b r1 1 2; c r2 0 1"}
SPEAKERS = "a ann; b ann; c bo"


@pytest.mark.parametrize(
    "tables",
    [
        {"utt2lang": "r1 en; r2 fr", "utt2spk": "r1 ann; r2 bo"},
        {"reco2lang": "r1 en; r2 fr", "reco2spk": "r1 ann; r2 bo"},
        {"spk2lang": "ann en; bo fr", "spk2utt": "ann a b; bo c"},
        {"lang2utt": "en a b; fr c", "utt2spk": SPEAKERS, "spk2utt": "ann a b; bo c"},
        {"lang2spk": "en ann; fr bo", "utt2spk": SPEAKERS},
        {"utt2lang": "c fr", "reco2lang": "r1 en; r2 de", "utt2spk": SPEAKERS},
    ],
    ids="+".join,
)
def test_labels_of_recordings_and_speakers_reach_the_segments(kaldi, tables):
    corpus = kaldi(**SEGMENTED, **tables)
    assert corpus.clips.select("language", "speaker").rows() == [
        ("eng", "ann"),
        ("eng", "ann"),
        ("fra", "bo"),
    ]
    assert (corpus.excluded, corpus.notes) == ({}, [])


@pytest.mark.parametrize("utt2spk", ["a en; b en; c fr", "a ENG; b ENG; c French", "a a; b b; c c"])
def test_a_utt2spk_that_only_fills_the_place_names_no_speakers(kaldi, utt2spk):
    corpus = kaldi(**SEGMENTED, utt2lang="a en; b en; c fr", utt2spk=utt2spk)
    assert corpus.clips["speaker"].is_null().all()
    assert corpus.notes[0].startswith("utt2spk only repeats the ")


@pytest.mark.parametrize(
    "filler",
    [
        {"utt2spk": "a a; b b; c c", "spk2utt": "a a; b b; c c", "spk2lang": "a en; b en; c fr"},
        {"utt2spk": "a en; b en; c fr", "utt2lang": "r1 en; r2 fr"},
        {"utt2spk": "a eng; b eng; c fra", "text": "a [eng] x; b [eng] y; c [fra] z"},
    ],
)
@pytest.mark.parametrize("real", [{"utt2speaker": SPEAKERS}, {"reco2spk": "r1 ann; r2 bo"}])
def test_real_speakers_are_read_beside_a_filler(kaldi, filler, real):
    clips = kaldi(**SEGMENTED, **filler, **real, spk2gender="ann f; bo m").clips
    rows = [("eng", "ann", "f"), ("eng", "ann", "f"), ("fra", "bo", "m")]
    assert clips.select("language", "speaker", "gender").rows() == rows


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"utt2split": "a train; b train; c test; c test"}, "utt2split line 4 repeats 'c'"),
        ({"reco2set": "r1 train; r2 test set"}, "reco2set line 2: test set"),
        ({"utt2talker": "a ann; a ann; b ann; c Bo Li"}, "columns.speaker=talker"),
    ],
)
def test_one_bad_line_does_not_hide_a_table_that_matters(kaldi, table, message):
    with pytest.raises(UserError, match=message):
        kaldi(**SEGMENTED, utt2lang="r1 en; r2 fr", **table)


def test_tables_without_a_role_are_read_or_else_named(kaldi, source):
    (source / "utt2vector").write_bytes(b"a \0B\xff\xfe\x80")
    tables = {"spk2accent": "ann New York; bo Lyon; bo Lyon; bo Paris", "utt2text": "a oh no"}
    corpus = kaldi(**SEGMENTED, utt2lang="r1 en; r2 fr", utt2spk=SPEAKERS, **tables)
    assert corpus.clips["accent"].to_list() == ["New York", "New York", "Lyon Paris"]
    assert corpus.clips["text"].to_list() == ["oh no", None, None]
    assert corpus.notes[0].startswith("utt2vector is not read")


@pytest.mark.parametrize("tag", ["noise", "no_speech", "sil"])
def test_a_tag_that_is_no_language_is_named(kaldi, tag):
    with pytest.raises(UserError, match=rf"text line 2: \[{tag}\] bonjour"):
        kaldi(**SEGMENTED, text=f"a [eng] x; b [{tag}] bonjour; c [fra] z")


@pytest.mark.parametrize("tags", [["eng", "org_jpn", "fra"], ["north", "north", "south"]])
def test_tags_of_one_kind_are_the_classes(kaldi, tags):
    text = "a [{}] x; b [{}] y; c [{}] z".format(*tags)
    assert kaldi(**SEGMENTED, text=text).clips["language"].to_list() == tags


def test_other_kaldi_tables_are_kept_or_named(kaldi):
    tables = {"spk2gender": "ann f; bo m", "utt2phones": "a p q", "utt2dur": "a 9", "rttm": ""}
    tables |= {"utt2lang": "r1 en; r2 fr", "utt2spk": SPEAKERS, "scp": "r1 a; r2 b; r3 c"}
    tables |= {"spk2utt": "", "text": "z stray"}
    corpus = kaldi(**SEGMENTED | tables)
    assert corpus.clips.select("gender", "end").rows() == [("f", 1), ("f", 2), ("m", 1)]
    assert corpus.excluded == {
        "recordings with no segments": 1,
        "lines of text with no utterance": 1,
    }
    assert corpus.notes[0].startswith("rttm is not read")
    assert corpus.notes[1:] == ["spk2utt is empty."]


def recording(name="r", **files):
    sources = [
        {"type": "file", "channels": channels, "source": f"{stem}.wav"}
        for stem, channels in (files or {"a": [0]}).items()
    ]
    return {"id": name, "sources": sources, "duration": 1.0}


def supervision(name, of="r", **fields):
    return {"id": name, "recording_id": of, "start": 0, "duration": 1.0, "channel": 0} | fields


def write_records(path, *records):
    path.parent.mkdir(exist_ok=True)
    lines = "\n".join(map(json.dumps, records))
    text = lines if ".jsonl" in path.name else json.dumps(records, indent=2)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@pytest.mark.parametrize("with_cuts", [False, True])
@pytest.mark.parametrize(
    "files", [{"abc": [0, 1, 2]}, {"a": [0], "b": [1], "c": [2]}, {"a": [0], "bc": [1, 2]}]
)
def test_each_supervision_has_its_channels(source, files, with_cuts):
    for stem in files:
        waves = [{"a": LEFT, "b": RIGHT, "c": THIRD}[letter] for letter in stem]
        write_audio(source / f"{stem}.wav", np.stack(waves, axis=1))
    channels = [0, [1], 2, [0, 1], [0, 1, 2]]
    parties = [supervision(f"s{n}", channel=own, language="en") for n, own in enumerate(channels)]
    if with_cuts:
        cut = {"id": "c", "start": 0, "duration": 1.0, "channel": [0, 1, 2], "type": "MultiCut"}
        cut |= {"recording": recording(**files), "supervisions": parties}
        write_records(source / "cuts.json", cut)
    else:
        write_records(source / "recordings.jsonl", recording(**files))
        write_records(source / "supervisions.jsonl", *parties)
    assert_heard(open_corpus(str(source)), LEFT, RIGHT, THIRD, MIX, (LEFT + RIGHT + THIRD) / 3)


@pytest.mark.parametrize(
    "pattern", ["x_{kind}_{split}.jsonl.gz", "{kind}_{split}.json", "{split}/{kind}.json.gz"]
)
def test_recordings_and_supervisions_need_no_cuts(put, source, pattern):
    def path(kind, split):
        return source / pattern.format(kind=kind, split=split)

    for split in ("train", "test"):
        put(f"{split}.wav")
        write_records(path("recordings", split), recording(**{split: [0]}), recording("spare"))
        custom = {"lang": "fr", "spk_id": 7, "age": "old", "start": 90, "words": ["a"]}
        first = supervision("a", start=0.25, duration=0.5, language="en", speaker="ann")
        write_records(path("supervisions", split), first, supervision("b", custom=custom))
    corpus = open_corpus(str(source))
    columns = "path", "split", "start", "end", "language", "speaker", "age"
    assert corpus.clips.select(columns).rows() == [
        (f"{source}/{split}.wav", split, *row)
        for split in ("test", "train")
        for row in [(0.25, 0.75, "eng", "ann", None), (0, 1, "fra", "7", "old")]
    ]
    assert corpus.excluded == {"recordings with no supervision": 2}
    for kind in ("recordings", "supervisions"):
        assert open_corpus(str(path(kind, "test"))).clips["id"].to_list() == ["a", "b"]


@pytest.mark.parametrize("spoilt", ["# checked", json.dumps(supervision("a", start=np.nan))])
def test_spoilt_supervisions_are_named(source, put, spoilt):
    write_records(source / "recordings.jsonl", recording())
    write_records(source / "supervisions_train.jsonl", supervision("a", language="en"))
    put("supervisions_test.jsonl", spoilt)
    with pytest.raises(UserError, match=r"supervisions_test\.jsonl line 1 is not"):
        open_corpus(str(source))


def test_cuts_stand_in_for_the_supervisions_of_their_split_only(source):
    write_records(source / "recordings.jsonl", recording())
    with pytest.raises(UserError, match="no supervisions or cuts"):
        open_corpus(str(source))
    for split in ("train", "test"):
        write_records(source / f"supervisions_{split}.jsonl", supervision(split, language="en"))
    cut = {"id": "cut", "start": 0, "duration": 1, "channel": 0, "custom": {"language": "de"}}
    write_records(source / "cuts_train.jsonl", cut | {"recording": recording()})
    corpus = open_corpus(str(source))
    assert corpus.clips.select("id", "language").rows() == [("cut", "deu"), ("test", "eng")]
    assert "supervisions_train.jsonl" in corpus.notes[0]
    (source / "recordings.jsonl").unlink()
    with pytest.raises(UserError, match="line 1: no recordings file beside it has 'r'"):
        open_corpus(str(source))


@pytest.mark.parametrize(
    ("cuts", "ids"),
    [("cv-de_cuts_train", ["cut", "fr"]), ("cv_cuts_train", ["cut"]), ("cuts", ["cut"])],
)
def test_cuts_stand_in_for_the_supervisions_of_their_prefix_only(source, cuts, ids):
    for code in ("de", "fr"):
        write_records(source / f"cv-{code}_recordings_train.jsonl", recording(**{code: [0]}))
        own = supervision(code, language=code)
        write_records(source / f"cv-{code}_supervisions_train.jsonl", own)
    cut = {"id": "cut", "start": 0, "duration": 1, "channel": 0, "custom": {"language": "de"}}
    write_records(source / f"{cuts}.jsonl", cut | {"recording": recording(de=[0])})
    assert open_corpus(str(source)).clips["id"].to_list() == ids


def write_shard(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as shard:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            shard.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize("pattern", ["{}-000123.tar", "{}/shard-000000.tar.gz"])
def test_webdataset_shards(source, tmp_path, pattern):
    wavs = [write_audio(tmp_path / "a.wav", wave).read_bytes() for wave in (LEFT, RIGHT)]
    members = {"x/a.wav": wavs[0], "x/a.json": b'{"language": "en", "speaker": 4}'}
    members |= {"x/b.language": b"fr\n", "x/b.txt": "déjà".encode(), "x/b.wav": wavs[1]}
    shards = [write_shard(source / pattern.format(split), members) for split in ("train", "val")]
    corpus = open_corpus(str(source))
    assert corpus.clips.select("split", "language", "speaker", "text").rows() == [
        (split, *row)
        for split in ("train", "dev")
        for row in [("eng", "4", None), ("fra", None, "déjà")]
    ]
    assert_heard(open_corpus(str(shards[0])), LEFT, RIGHT)
    shards[1].write_bytes(shards[1].read_bytes()[:20_000])
    with pytest.raises(UserError, match="is damaged"):
        open_corpus(str(source))


def three_samples(tmp_path, **fields):
    wav = write_audio(tmp_path / "a.wav", LEFT).read_bytes()
    sample = {"wav": wav, "json": json.dumps({"language": "en"} | fields).encode()}
    members = {f"{key}.{field}": sample[field] for key in "abc" for field in sample}
    return write_shard(tmp_path / "shard-0.tar", members)


@pytest.mark.parametrize("meta", [{"speaker": "ann"}, [{"speaker": "ann"}], {"speaker": ["ann"]}])
def test_a_nested_field_is_a_column(tmp_path, meta):
    with pytest.raises(UserError, match=r"columns\.speaker=meta\.speaker"):
        open_corpus(str(three_samples(tmp_path, meta=meta)))


@pytest.mark.parametrize("fault", ["cut", "cut in a header", "bad header", "joined"])
def test_a_shard_must_end_in_its_end_blocks(tmp_path, fault):
    shard = three_samples(tmp_path)
    with tarfile.open(shard) as members:
        whole, last = shard.read_bytes(), members.getmember("c.wav").offset
    spoilt = {"cut": whole[:last], "cut in a header": whole[: last + 99], "joined": whole * 2}
    shard.write_bytes(spoilt.get(fault, whole[:last] + b"?" + whole[last + 1 :]))
    with pytest.raises(UserError, match="is damaged"):
        open_corpus(str(shard))


def test_a_plain_archive_is_called_one(source):
    archive = write_shard(source / "corpus.tar", {"de/a.wav": b"RIFF", "de/a.txt": b"ja"})
    with pytest.raises(UserError, match=r"an archive\. Unpack it"):
        open_corpus(str(archive))
