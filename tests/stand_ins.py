"""Small stand-ins for the files that the manual's examples name."""

import re
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import torch
from helpers import TOY_PITCH_HZ, tone, toy_rows, write_audio, write_rows

from lidbench.bench import run
from lidbench.tasks.protocol.transcripts import MONO_RUNS
from lidbench.upstreams.sources.s3prl_shim import import_hub

SIZES = (("train", 4), ("dev", 2), ("test", 2))
WORDS = ["abba", "ba", "bab"]
ENCODER = """import torch


class MyEncoder(torch.nn.Module):
    def __init__(self, width=8, checkpoint=None):
        super().__init__()
        self.frames = torch.nn.Conv1d(1, width, 400, 320)

    def forward(self, waves):
        return [self.frames(wave[None]).T.abs()[None] for wave in waves]
"""


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def manifest(path):
    write_rows(path, [row | {"text": "ab ba"} for row in toy_rows(path.parent, SIZES)])


def calls(path):
    rows = toy_rows(path.parent, SIZES)
    write_rows(path, [row | {"speaker": None, "TalkerId": row["speaker"]} for row in rows])


def further_clips(*labels):
    def build(path):
        rows = [
            {"path": f"{path.stem}/{n}.wav", "language": label} for n, label in enumerate(labels)
        ]
        for number, row in enumerate(rows):
            write_audio(path.parent / row["path"], tone(500, 1, seed=1000 + number))
        write_rows(path, rows)

    return build


def decisions(path):
    provide("manifest.csv")
    pl.read_csv("manifest.csv").select("path", predicted="language").write_csv(path)


def corpus(folder):
    manifest(folder / "manifest.csv")


def sound(path, seconds=2):
    write_audio(path, tone(300, seconds, seed=len(path.name)))


def sounds(*names):
    return lambda folder: [sound(folder / name) for name in names]


def text(content):
    return lambda path: write_text(path, content)


def finished_run(**keys):
    def build(folder):
        manifest(data := Path("trained-on/manifest.csv"))
        shutil.copytree(run(data=data, upstream="fbank", out="trained", **keys)["run_dir"], folder)

    return build


def run_config(path):
    finished_run()(Path("finished"))
    shutil.copy("finished/config.yaml", path)


def common_voice(folder):
    for language in TOY_PITCH_HZ:
        for split, size in SIZES:
            lines = ["client_id\tpath\tsentence\tlocale"]
            for number in range(size):
                name = f"{language}{split}{number}.mp3"
                wave = tone(TOY_PITCH_HZ[language] + len(split), 0.5, seed=number)
                write_audio(folder / language / "clips" / name, wave)
                lines.append(f"{name}\t{name}\tab\t{language}")
            write_text(folder / language / f"{split}.tsv", "\n".join(lines))


def slingua(folder):
    write_text(folder / "train_videoid.txt", "trainvideo1\ten\ntrainvideo2\tde\n")
    write_text(folder / "eval_videoid.txt", "evalvideo01\ten\n")
    write_text(folder / "labels.txt", "evalvideo01_16k_0 en\n")
    for name in ("train/en/trainvideo1_16k", "train/de/trainvideo2_16k"):
        sound(folder / "data" / f"{name}.wav")
    sound(folder / "data/eval/en/evalvideo01_16k_0.wav")


def ml_superb(folder):
    lists = {"10min_train": [1], "1h_train": [1, 2], "10min_dev": [3], "10min_test": [4]}
    for position, (name, source) in enumerate(MONO_RUNS.items()):
        language = name[:3]
        place = folder / source / language
        for kind, numbers in lists.items():
            clips = {f"{source}_{language}_{number:06}": number for number in numbers}
            lines = "".join(f"{clip}\tx\t你好\n" for clip in clips)
            write_text(place / f"transcript_{kind}.txt", lines)
            for clip, number in clips.items():
                write_audio(place / f"wav/{clip}.wav", tone(200 + 99 * position, 0.5, seed=number))


def jamendo_lyrics(folder):
    songs = [{"Filepath": f"{name}.mp3", "Artist": name, "Language": "English"} for name in WORDS]
    for name in WORDS:
        write_audio(folder / f"mp3/{name}.mp3", tone(100 * len(name), 3))
        write_text(folder / f"lyrics/{name}.txt", " ".join(WORDS))
        write_text(folder / f"lyrics/{name}.words.txt", "\n".join(WORDS))
        write_text(folder / f"annotations/words/{name}.csv", "word_start,word_end\n0,1\n1,2\n2,3")
    write_rows(folder / "JamendoLyrics.csv", songs)


def rooms(folder):
    write_audio(folder / "room.wav", np.exp(-np.arange(800) / 80, dtype=np.float32))


def fairseq_checkpoint(path):
    import_hub()
    from s3prl.upstream.wavlm.WavLM import WavLM, WavLMConfig

    config = {"encoder_layers": 1, "encoder_embed_dim": 16, "encoder_attention_heads": 2}
    config |= {"encoder_ffn_embed_dim": 8, "conv_feature_layers": "[(8, 400, 320)]"}
    config |= {"conv_pos": 16, "conv_pos_groups": 2}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"cfg": config, "model": WavLM(WavLMConfig(config)).state_dict()}, path)


BUILDERS = {
    "calls.csv": calls,
    **dict.fromkeys(["manifest.csv", "corpus.csv", "corpus/manifest.csv"], manifest),
    "CORPUS": corpus,
    "radio.csv": further_clips("deu", "eng"),
    "scores.csv": decisions,
    "ckpt/step-*.pt": text("1"),
    "corpora/cv-corpus-17.0": common_voice,
    "Slingua": slingua,
    "eighth_version": ml_superb,
    "jamendolyrics": jamendo_lyrics,
    "musan": sounds("noise/a.wav", "music/ab.wav", "speech/abc.wav"),
    "RIRS_NOISES": rooms,
    "recordings": sounds("a.flac"),
    "truth.rttm": text("SPEAKER talk 1 0 2 <NA> <NA> de"),
    **dict.fromkeys(["song.mp3", "chanson.flac", "talk.wav", "clip.wav"], sound),
    **dict.fromkeys(["lyrics.txt", "paroles.txt"], text(" ".join(WORDS))),
    **dict.fromkeys(["experiment.yaml", "grid.yaml"], text("data: manifest.csv\nupstream: fbank")),
    "config.yaml": run_config,
    "my_encoder.py": text(ENCODER),
    "runs/*/checkpoint_best.pt": fairseq_checkpoint,
    **dict.fromkeys(["RUN", "RUN_A", "colleague/runs"], finished_run()),
    "RUN_B": finished_run(seed=2),
    "runs": lambda folder: finished_run(seed=5)(folder / "one"),
    "CTC_RUN": finished_run(task="ml-superb-asr-lid-10min"),
}


def provide(example):
    """Make what the example names, unless an earlier example on its page has."""
    example = re.sub(r"#.*", "", example)
    for name, build in BUILDERS.items():
        path = Path(name.replace("*", "a"))
        if re.search(rf"(?<![\w/.-]){re.escape(name)}/?(?![\w/.-])", example) and not path.exists():
            build(path)
