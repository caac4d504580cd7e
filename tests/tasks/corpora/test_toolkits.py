"""Kaldi folders, Lhotse cuts and a folder per language."""

import gzip
import json

import numpy as np
import pytest
from helpers import write_audio

from lidbench import UserError
from lidbench.tasks.corpora import open_corpus
from lidbench.tasks.corpora.pipes import command_input


@pytest.mark.parametrize(
    "command",
    [
        "sox 'my dir/a#1.wav' -c 1 -t wavpcm -|",
        '/usr/bin/sox -R -t flac "my dir/a#1.wav" -r16k -b 16 -t wav - rate 16000 |',
        r"ffmpeg -nostdin -v 8 -i my\ dir/a#1.wav -ar 16000 -ac 1 -f wav pipe:1 2>/dev/null |",
        "ffmpeg -i 'my dir/a#1.wav' -f wav - | sox -t wav - -r 16000 -t wav - |",
        "flac -c -d -s 'my dir/a#1.wav' |",
        "sph2pipe -f wav -p 'my dir/a#1.wav' |",
        "cat 'my dir/a#1.wav' |",
    ],
)
def test_a_plain_conversion_gives_its_file(command):
    assert command_input(command) == ("my dir/a#1.wav", 0)


@pytest.mark.parametrize(
    "command",
    [
        "sox a.wav -t wav - speed 0.9 |",
        "sox a.wav -t wav - | sox -t wav - -t wav - trim 0 3 |",
        "sox a.wav -t wav - remix 2 1 |",
        "sox a.wav -c 1 -t wav - | sox -t wav - -t wav - remix 2 |",
        "ffmpeg -i a.wav -af 'pan=mono|c0=c0-c1' -f wav - |",
        "sox -m a.wav b.wav -t wav - |",
        "sox -v 0.5 a.wav -t wav - |",
        "ffmpeg -ss 10 -i a.mp3 -f wav - |",
        "sph2pipe -t 0:5 a.sph |",
        "wav-reverberate a.wav - |",
        "cat $ROOT/a.wav |",
        "cat a.wav; echo |",
        "cat 'a.wav |",
        "|",
    ],
)
def test_a_command_that_may_change_the_audio_gives_none(command):
    assert command_input(command) is None


def kaldi_folder(put, folder, **files):
    defaults = {"scp": "a a.wav\n", "utt2lang": "a en\n"}
    for name, text in (defaults | files).items():
        if text is not None:
            put(f"{folder}/{'wav.scp' if name == 'scp' else name}", text)


def test_kaldi_splits_segments_and_recipe_relative_paths(put, source):
    audio = put("downloads/long one.wav")
    kaldi_folder(
        put,
        "data/train_10min",
        scp="\ufeffrec sox 'downloads/long one.wav' -c 1 -t wavpcm -|\r\n\r\n",
        segments="u1 rec 0 1.5\nu2\trec\t1.5\t-1\n",
        utt2lang="u2 de\nu1 EN \nu3 fr\n",
        utt2spk="u1 s1\nu2 s2\n",
        text="u1 two  words\nu2\n",
    )
    kaldi_folder(put, "data/valid", scp=f"a {audio}\n", utt2lang=None, text="a [fra] oui\n")
    kaldi_folder(put, "data/test_ood", scp="a downloads/long one.wav")
    corpus = open_corpus(str(source / "data"))
    assert corpus.clips.select("id", "split", "language", "speaker", "start", "end").rows() == [
        ("a", "test_ood", "eng", None, None, None),
        ("u1", "train", "eng", "s1", 0, 1.5),
        ("u2", "train", "deu", "s2", 1.5, None),
        ("a", "dev", "fra", None, None, None),
    ]
    assert corpus.clips["text"].to_list() == [None, "two  words", None, "oui"]
    assert set(corpus.clips["path"]) == {str(audio)}
    assert corpus.excluded == {"utterances of utt2lang with no audio": 1}
    assert open_corpus(str(source / "data/train_10min")).clips["split"].is_null().all()


def test_kaldi_with_several_training_sets(put, source):
    for name in ("train_1h", "train_sp", "test"):
        kaldi_folder(put, name)
    with pytest.raises(UserError, match="several training sets: train_1h, train_sp"):
        open_corpus(str(source))
    kaldi_folder(put, "train")
    corpus = open_corpus(str(source))
    assert corpus.clips["split"].to_list() == ["test", "train"]
    assert corpus.excluded == {"further training folders": 2}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"scp": "a touch ran |\n"}, r"wav.scp line 1: touch ran \|"),
        ({"scp": "a dump/wav.ark:17\n"}, "wav.scp line 1"),
        ({"scp": "a a.wav\na b.wav\n"}, "line 2 repeats 'a'"),
        ({"scp": "a sox stereo.wav -c 1 -t wav - |\n", "segments": "a a 0 1 1\n"}, "no channel"),
        ({"segments": "a a 0 1 left\n"}, "no channel"),
        ({"reco2file_and_channel": "a a A\nb a left\n"}, "do not end in a channel"),
        ({"lang2utt": "de a\n"}, "utt2lang line 1 labels 'a' as en, but lang2utt line 1 as de"),
        ({"utt2lang": None}, "no utt2lang"),
        ({"utt2lang": "b en\n"}, "not in utt2lang"),
        ({"utt2lang": "a,en\n"}, "an utterance and one label"),
        ({"segments": "a other 0 1\n"}, "not in wav.scp"),
        ({"segments": "a a 0\n"}, "utterance recording start end"),
        ({"segments": "a a 0 soon\n"}, "segments line 1: soon"),
    ],
)
def test_kaldi_faults_are_named_and_no_command_runs(put, source, tmp_path, files, message):
    write_audio(source / "stereo.wav", np.zeros((10, 2)))
    kaldi_folder(put, ".", **files)
    with pytest.raises(UserError, match=message):
        open_corpus(str(source))
    assert not list(tmp_path.rglob("ran"))


def cut(name, spans, kind="file", where="a.wav", channels=(0,), **recording):
    supervisions = [
        {"id": f"s{n}", "start": start, "duration": seconds, "language": "German", "speaker": "x"}
        for n, (start, seconds) in enumerate(spans)
    ]
    recording["sources"] = [{"type": kind, "channels": list(channels), "source": where}]
    fields = {"start": 10.0, "duration": 5.0, "channel": 0, "type": "MonoCut"}
    return {"id": name, "supervisions": supervisions, "recording": recording, **fields}


def write_cuts(path, *cuts):
    with gzip.open(path, "wt") as file:
        file.writelines(json.dumps(cut) + "\n" for cut in cuts)
    return path


def test_lhotse_supervisions_are_clips_in_recording_time(put, source):
    audio = put("a.wav")
    write_cuts(
        source / "mls-de_cuts_train.jsonl.gz",
        cut("two", [(-1, 2), (3.5, 9)]),
        cut("bare", []),
        cut("fast", [(0, 1)], transforms=[{"name": "Speed"}]),
        {"id": "mix", "tracks": [], "type": "MixedCut"},
    )
    piped = cut("one", [(1, 2)], "command", "flac -cds a.wav", transforms=[{"name": "Resample"}])
    test = write_cuts(source / "cuts_test.jsonl.gz", piped)
    corpus = open_corpus(str(source))
    assert corpus.clips.select("id", "split", "start", "end", "language", "path").rows() == [
        ("one", "test", 11, 13, "deu", str(audio)),
        ("two/s0", "train", 10, 11, "deu", str(audio)),
        ("two/s1", "train", 13.5, 15, "deu", str(audio)),
    ]
    assert list(corpus.excluded.values()) == [1, 1, 1]
    assert open_corpus(str(test)).clips["id"].to_list() == ["one"]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (cut("c", [(0, 1)], "command", "touch ran"), "runs no commands"),
        (cut("c", [(0, 1)], "memory", ""), "'memory' source"),
        (cut("c", [(0, 1)], channels=(1, 2)), "lacks the channels"),
        ({"id": "c", "type": "MonoCut"}, "line 1 is not a Lhotse cut with its recording"),
    ],
)
def test_lhotse_faults_are_named(source, bad, message):
    with pytest.raises(UserError, match=message):
        open_corpus(str(write_cuts(source / "cuts.jsonl.gz", bad)))


@pytest.mark.parametrize("pattern", ["{split}/{language}", "{language}/{split}"])
def test_folders_with_splits_on_either_level(put, source, pattern):
    for split in ("train", "valid", "test_noisy"):
        for language in ("English", "Kiezdeutsch"):
            put(pattern.format(split=split, language=language) + "/a.WAV")
    clips = open_corpus(str(source)).clips
    assert sorted(clips.select("split", "language", "speaker").rows()) == [
        (split, language, None)
        for split in ("dev", "test_noisy", "train")
        for language in ("Kiezdeutsch", "eng")
    ]


def test_folders_with_speakers_strays_and_links(put, source):
    for name in ("de/Val Smith/1.wav", "de/bo/x/2.wav", "fr/clips/3.flac", "stray.wav"):
        put(name)
    for name in ("de/._1.wav", "__MACOSX/de/1.wav", "de/notes.txt"):
        put(name, "")
    (source / "fr/loop").symlink_to(source / "fr")
    corpus = open_corpus(str(source))
    assert corpus.clips.select("language", "speaker", "split").rows() == [
        ("deu", "Val Smith", None),
        ("deu", "bo", None),
        ("fra", None, None),
    ]
    assert (corpus.name, corpus.official, list(corpus.excluded.values())) == ("corpus", False, [1])


def test_a_file_name_in_a_legacy_encoding_is_named(put, source):
    put("de/a.wav")
    put("fr/\udce9.wav", "")
    with pytest.raises(UserError, match=r"xe9\.wav. is not UTF-8"):
        open_corpus(str(source))
