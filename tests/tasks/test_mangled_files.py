"""Our own readers give a result or a `UserError`, whatever is typed into their files."""

import random
import re

import pytest
from helpers import tone, write_audio

from lidbench import UserError
from lidbench.tasks.corpora import open_corpus
from lidbench.tasks.lyrics.songs import word_spans
from lidbench.tasks.lyrics.text import parse_lyrics, read_lyrics

PIECES = [
    *",;\t\n\r\"'|-. \0*^$é\\/~#:[]{}()<>&`=\ufeff\u0301\u2028٣",
    *("", "inf", "nan", "1e400", "-1", "1:30", "9" * 5000, "x" * 300, "~nobody-here/", "\\ud800"),
    *("path", "Start", "duration", "offset", "Origin", "vocals", "^a$", "null", "[" * 2000, "&#"),
]
FILES = {
    "m.csv": "id,path,lang,offset,duration,vocals\n1,é.wav,en,1,2,1-2 3-4\n2,b.wav,no,0,2,none\n",
    "m.jsonl": '{"path": "a.wav", "lang": "no", "end": 2.5}\n{"path": "b.wav", "lang": "nan"}\n',
    "kaldi/wav.scp": "r1 wav/a.wav\nr2 sox wav/b.flac -t wav - |\n",
    "kaldi/segments": "u1 r1 0.5 2.25\nu2 r2 1 -1\n",
    "kaldi/utt2lang": "u1 no\nu2 nan\n",
    "slingua/train_videoid.txt": "abcdefghijk en\n_bcdefghij- no\n",
    "slingua/eval_videoid.txt": "Ebcdefghijk en\n",
    "slingua/labels.txt": "Ebcdefghijk_16k_0 en\n",
    "lyrics.txt": "[Verse 1]\nHello, déjà vu (x2)\nrock &amp; roll &#233;\n",
    "words.csv": "word,start,end\nHello,0.5,0.9\nvu,1:01.0,1:01.5\n",
}


def mangled(text, generator):
    parts = re.findall(r"\w+|\W", text)
    for _ in range(generator.randint(1, 3)):
        at = generator.randrange(len(parts))
        parts[at : at + generator.randint(0, 1)] = [generator.choice([*PIECES, *parts[:9]])]
    return "".join(parts)


@pytest.mark.parametrize("name", FILES)
def test_a_mangled_file_is_read_or_refused(name, tmp_path):
    for clip in ("train/en/abcdefghijk_16k", "eval/en/Ebcdefghijk_16k_0"):
        write_audio(tmp_path / f"slingua/data/{clip}.wav", tone(300, 0.1))
    (tmp_path / "kaldi").mkdir()
    for other, text in FILES.items():
        (tmp_path / other).write_bytes(text.encode())
    source = tmp_path / name.partition("/")[0]
    readers = {"lyrics.txt": read_lyrics, "words.csv": word_spans}
    read = readers.get(name, lambda path: open_corpus(str(path)).clips)
    generator, outcomes = random.Random(0), set()
    for _ in range(100):
        (tmp_path / name).write_bytes(mangled(FILES[name], generator).encode())
        try:
            read(source)
            outcomes.add("read")
        except UserError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_endless_lines_of_lyrics_are_read():
    assert len(parse_lyrics("(verse:" + "*" * 200_000 + "x\n&#" + "9" * 5000 + ";")) == 2
