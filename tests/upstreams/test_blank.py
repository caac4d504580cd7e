"""A recogniser's blank is the one that it writes, whatever its files say."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import fetch_or_skip
from safetensors.torch import load_file, save_file
from tiny_models import save_recogniser

from lidbench import UserError
from lidbench.bench.alignment.acoustic import AcousticModel, Checkpoint, Clip
from lidbench.upstreams import locate, resolve
from lidbench.upstreams.contract import PROBE_FILE, probe_wave
from lidbench.upstreams.sources.hub import on_disk
from lidbench.upstreams.sources.located import fingerprint
from lidbench.upstreams.upstream import Upstream

FAIRSEQ = ["<s>", "<pad>", "</s>", "<unk>", "|", "a", "b", "c"]
LAST = ["a", "b", "c", "|", "[UNK]", "[PAD]"]


def describe(folder, tokens, pad_token_id):
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    config = json.loads((folder / "config.json").read_text()) | {"pad_token_id": pad_token_id}
    (folder / "config.json").write_text(json.dumps(config))


def recogniser(folder, tokens, pad_token_id, favoured):
    save_recogniser(folder)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] /= 25
    weights["lm_head.bias"][[favoured] if favoured is not None else []] = 10
    save_file(weights, folder / "model.safetensors")
    describe(folder, tokens, pad_token_id)
    return replace(resolve(f"hf:{folder}"), options={"output": "pllr"})


@pytest.mark.parametrize(
    ("tokens", "pad_token_id", "favoured", "blank"),
    [
        (FAIRSEQ, 1, 0, 0),
        (FAIRSEQ, None, 0, 0),
        (FAIRSEQ, 1, 1, 1),  # finetuned further in transformers
        (FAIRSEQ, 0, 1, 1),
        (["<pad>", "<s>", "a"], 0, 1, 1),
        (LAST, 0, 5, 5),  # the config's default points at a letter
        (LAST, 99, 5, 5),
        (LAST, 0, 0, 0),  # and was trained so
        (["a", "b", "_", "|", "<pad>"], 4, 2, 2),
        (["a", "b", "|"], 0, 7, 7),  # the blank follows the vocabulary, unnamed
        (LAST, 5, 3, 5),  # a word break is no blank
        (LAST, 5, 1, 5),  # nor a letter that random weights dwell on
        (LAST, 0, None, 5),
        (["a", "<blk>", "b"], None, None, 1),
        (FAIRSEQ, 1, None, 1),
    ],
)
def test_the_blank_and_only_a_corrected_one_changes_the_fingerprint(
    tokens, pad_token_id, favoured, blank, tmp_path
):
    upstream = Upstream(locate(recogniser(tmp_path, tokens, pad_token_id, favoured)), "fp32")
    output = upstream.module.output
    assert output.columns[upstream.streams[0].blank] == output.columns[output.blank] == blank
    files = ["config.json", "preprocessor_config.json", "model.safetensors", "vocab.json"]
    of_files = fingerprint({"output": "pllr"}, [tmp_path / name for name in files])
    assert (upstream.located.fingerprint == of_files) == (blank == pad_token_id)


def test_a_second_look_at_a_checkpoint_loads_no_model(tmp_path, monkeypatch):
    card = recogniser(tmp_path, FAIRSEQ, 1, 0)
    first = locate(card).fingerprint
    monkeypatch.delattr("lidbench.upstreams.checkpoint.build_encoder")
    assert locate(card).fingerprint == first


def test_a_model_without_any_sign_of_a_blank_is_refused(tmp_path):
    with pytest.raises(UserError, match="names no blank"):
        Upstream(locate(recogniser(tmp_path, ["a", "b"], None, None)))


def test_the_tokenizer_names_the_blank_and_the_word_break(tmp_path):
    card = recogniser(tmp_path, ["a", "sil", "<sp>", "▁b"], None, None)
    settings = {"pad_token": {"content": "sil"}, "word_delimiter_token": "<sp>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    model = AcousticModel(Checkpoint(card, "fp32", torch.device("cpu"), []))
    assert (model.blank, model.texts) == (1, ["a", "", " ", " b"])


@pytest.mark.slow
def test_real_weights_in_fairseqs_order_transcribe_as_before(tmp_path):
    card = fetch_or_skip("wav2vec2-base-960h-logits").card
    source, _ = on_disk(card, card.source.removeprefix("hf:"))
    (tmp_path / "model.safetensors").symlink_to(source / "model.safetensors")
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copy(source / name, tmp_path)
    columns = json.loads((source / "vocab.json").read_bytes())
    letters = sorted(columns, key=columns.get)[4:]

    def transcript(card):
        model = AcousticModel(Checkpoint(card, "fp32", torch.device("cpu"), []))
        return model.blank, model.transcribe(Clip(PROBE_FILE, 0, len(probe_wave())))

    describe(tmp_path, FAIRSEQ[:4] + letters, 1)
    assert transcript(resolve(f"hf:{tmp_path}")) == transcript(card)
    describe(tmp_path, ["E", *FAIRSEQ[1:4], *(token for token in letters if token != "E")], 1)
    with pytest.raises(UserError, match=r"writes column 0 as its blank.* calls that 'E'"):
        transcript(resolve(f"hf:{tmp_path}"))
