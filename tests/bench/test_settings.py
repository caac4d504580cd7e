"""Nothing that a user writes in YAML, types or passes is dropped, and none of it costs much."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import DEMO, demo_waves, spy

from lidbench import UserError
from lidbench._utils.yaml_files import read_yaml
from lidbench.bench import attribute, fuse, predict, run, sweep
from lidbench.bench.api import experiments
from lidbench.bench.cli import main
from lidbench.bench.config.arguments import gather
from lidbench.bench.config.resolution import resolve
from lidbench.bench.config.unused import check_used
from lidbench.bench.execution.grid import expand_grid
from lidbench.upstreams import load
from lidbench.upstreams.card import read_card

BASE = {"data": "corpus.csv", "upstream": "fbank"}
FIXTURES = Path(__file__).parents[1] / "fixtures"
LINEAR, CLIP = FIXTURES / "format-1" / "linear", min((DEMO / "audio").iterdir())
SIZED = """import torch
class Sized(torch.nn.Linear):
    def __init__(self, width, num_classes, K=1, k=1, numHeads=1):
        super().__init__(width, num_classes)
        self.extra = torch.nn.Parameter(torch.zeros(100 * K + 10 * k + numHeads))
    def forward(self, clips):
        return super().forward(torch.stack([clip.mean(0) for clip in clips])) + self.extra.sum()
"""


def file(text, name="a.yaml"):
    Path(name).write_text(text)
    return Path(name)


def grid(*arguments):
    return [config for config, _ in expand_grid(gather([BASE, *arguments], {})).configs]


def command(*words):
    with pytest.raises(SystemExit) as exited:
        main(list(map(str, words)))
    return exited.value.code


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("train: {lr: 1}\nseed: 1\ntrain: {epochs: 2}", "train"),
        ("train.lr: 1\ntrain:\n  lr: 2", "train.lr"),
        ("layer-norm: true\n\nLayer_Norm: false", "layer_norm"),
        ("seed: 1\n\n'seed': 1", "seed"),
        ("include: [{seed: 1,\n\n  seed: 2}]", "include.seed"),
        ("<<: {seed: 1}\n\n<<: {head: gmm}", "<<"),
        ("<<: {seed: 1,\n\n  seed: 2}", "seed"),
    ],
)
def test_a_key_given_twice_in_a_file_stops_with_both_lines(text, name):
    with pytest.raises(UserError, match=f"a.yaml gives '{name}' twice, on line 1 and line 3"):
        gather([file(text)], {})


@pytest.mark.parametrize(
    "text", ["licence: a\nLicense: b", "options: {a: 1}\noptions: {}", "options: {a: 1,\n a: 2}"]
)
def test_a_card_gives_no_key_twice(text):
    with pytest.raises(UserError, match="twice, on line 2 and line 3"):
        read_card(file(f"source: a.py:A\n{text}"))


def test_a_revision_that_pins_nothing_is_said(tmp_path, capsys):
    assert read_card(file("source: a.py:A\nrevision: 007", tmp_path / "a.yaml")).revision == "007"
    assert "a.yaml is not used: it applies only to a model on the Hub" in capsys.readouterr().err


def test_a_card_option_keeps_its_case_and_its_number():
    card = read_card(
        file("source: a.py:A\noptions: {K: 010, k: 1e-2, at: 1:30, <<: {K: 1, n: 0x10}}")
    )
    assert card.options == {"K": 10, "k": 0.01, "at": "1:30", "n": 16}


def test_a_card_gives_no_text_for_a_number():
    def states(number):
        card = file(f"source: {spy('Spectra')}\noptions:\n  scale: {number}")
        return load(str(card))(demo_waves(1))[0]

    assert states("'2'").equal(states("2")) and not states("2").equal(states("3"))
    with pytest.raises(UserError, match="without a comma"):
        states("0,5")


def test_merge_keys_and_document_marks_follow_yaml():
    text = (
        "---\ninclude:\n- &a {seed: 1, head: gmm}\n- {<<: [*a, {head: gsv, pca: 2}], Seed: 2}\n---"
    )
    assert gather([file(text)], {})["include"][1] == {"seed": "2", "head": "gmm", "pca": "2"}
    for text, fault in [
        ("seed: 1\n---\nseed: 2", "line 3 starts a second document"),
        ("data: !env CORPUS", "line 1 has the tag !env"),
        ("? [a]\n: 1", "line 1 has a key that is not text"),
        ("<<: 1", "line 1 is merged"),
        ("head: [[gmm]]", "lists or keys inside its list"),
    ]:
        with pytest.raises(UserError, match=fault):
            grid(file(text))


def nested(first, later):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {later.format(', '.join([f'*a{n}'] * 9))}\n" for n in range(9)
    )


@pytest.mark.parametrize(
    "text",
    [
        nested("[1]", "[{}]"),
        nested("{}", "{{<<: [{}]}}"),
        "a: &a [*a]",
        "a: &a {<<: *a}",
        "a: " + "[" * 21 + "]" * 21,
        "a: " + "[" * 100_000,
        f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]",
        "#" * 1_000_001,
    ],
    ids=range(8),
)
def test_yaml_that_grows_is_refused_by_every_reader(text):
    for read in (read_card, lambda path: gather([path], {})):
        with pytest.raises(UserError, match=r"too large.* 50,000 values and 20 levels"):
            read(file(text))


def test_what_multiplies_is_refused_but_the_largest_grid_is_read():
    seeds = list(map(str, range(10_000)))
    assert read_yaml(file(f"seed: [{','.join(seeds)}]"), str) == {"seed": seeds}
    for keys, limit in [
        ({"seed": range(10**12)}, "50,000 values"),
        ({"seed": seeds, "include": [{"head": "gmm"}] * 10_000}, "limit is 10,000"),
        ({"seed": seeds, "exclude": [{"seed": seeds}]}, "limit is 200,000"),
    ]:
        with pytest.raises(UserError, match=limit):
            grid(keys)


def test_a_key_typed_twice_stops_unless_both_agree(capsys):
    assert gather(["seed=1", "Seed=1"], {"seed": 1}) == {"seed": "1"}
    for arguments, keys in [
        (["train.lr=1", "Train.LR=2"], {}),
        (["train.lr=1"], {"train": {"lr": 2}}),
        ([{"train.lr": 1, "train": {"lr": 2}}], {}),
    ]:
        with pytest.raises(UserError, match=r"train\.lr is given twice, as 1 and as 2"):
            gather(arguments, keys)
    assert gather([file("seed: 1"), file("seed: 2", "b.yaml")], {}) == {"seed": "2"}
    assert "b.yaml replaces the seed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fuse", LINEAR, "out=a", "out=b"], "out is given twice"),
        (["cache", "prune", "cache.max_gb="], "cache.max_gb= has no value"),
        (["leaderboard", LINEAR, "--out", "a", "--out=b"], "--out is given twice"),
        (["upstream", "check", "fbank", "--device=cpu", "--device=cuda"], "--device is given"),
        (["predict", LINEAR, CLIP, "data=x.csv"], "data is not used"),
        (["predict", FIXTURES / "format-1/fused", CLIP, "members.1.speech=x"], "speech is not"),
        (["predict", LINEAR, CLIP, "--step", "2"], "--step is not used"),
        (["predict", LINEAR, CLIP, "trust=true"], "trust= is no key"),
        (["attribute", LINEAR, "--audio", CLIP, "data=x.csv"], "data is not used"),
        (["attribute", LINEAR, "--audio", CLIP, "--minutes", "1"], "--minutes is not used"),
        (["attribute", LINEAR, "minutes=1"], "minutes= is no key"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_no_command_drops_an_argument(words, message, capsys):
    assert command(*words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "typed",
    [
        "augmentation.musan=musan",
        "head=ctc window.train_seconds=3",
        "head=ctc window.train_seconds=20",
        "head=gmm train.epochs=30",
        "head=gmm augmentation.specaugment=true",
        "head=chance upstream=mfcc",
        "train.lora_rank=4",
        "train.language_exponent=0.5",
        "align.segment=false",
        "task=lyrics-alignment upstream=wav2vec2-base-960h seed=2",
    ],
)
@pytest.mark.parametrize("start", [run, sweep])
def test_a_key_that_would_do_nothing_stops_the_run(start, typed):
    unused = typed.split()[-1].partition("=")[0]
    with pytest.raises(UserError, match=f"{unused} is not used: it applies only"):
        start(BASE, *typed.split())
    assert not Path("runs").exists()


def test_what_cannot_change_the_result_is_only_said(toy, capsys):
    idle = {"slurm.gpus": 1, "wandb.project": "p", "workers": 2, "precision": "bf16"}
    idle["augmentation.seed"] = 0
    keys = BASE | {"data": toy, "train.epochs": 1}
    first = run(keys)
    assert "is not used" not in capsys.readouterr().err
    assert run(keys, idle) == first
    assert predict(first["run_dir"], CLIP, feed="live") == predict(first["run_dir"], CLIP)
    said = capsys.readouterr().err
    assert [key for key in (*idle, "feed") if f"{key} is not used" not in said] == []


def test_in_a_grid_a_key_must_apply_to_a_cell_that_runs():
    assert [c.train.epochs for c in grid("head=linear,gmm", "train.epochs=2")] == [2, None]
    assert (
        len(grid("tuning=frozen,lora", {"exclude": [{"upstream": "fbank", "tuning": "lora"}]})) == 1
    )
    for keys, message in [
        ({"head": "linear,gmm", "train.epochs": 2, "exclude.head": "linear"}, "epochs is not used"),
        ({"tuning": "frozen,lora", "train.lora_rank": 2}, "lora_rank is not used"),
        ({"include": [{"head": "gmm", "train.lr": 1}], "train.lr": 2}, "train.lr is not used"),
        ({"head": "linear,gmm", "head_options.gausians": 2}, "Did you mean: gaussians"),
        ({"include": [{"head": "gmm", "out": "other"}]}, "out holds for the whole sweep"),
        ({"seed": "1,2", "exclude.seed": 3}, "exclude rule .* matches no cell"),
        ({"fuse": [{"head": "gmm"}]}, "fuse rule .* matches no cell"),
    ]:
        with pytest.raises(UserError, match=message):
            grid(keys)
    with pytest.raises(UserError, match="head=ivector of entry 1 under include: Another head"):
        expand_grid(gather(["low-resource-table1", "data=corpus.csv", "head=ecapa"], {}))
    assert [c.upstream for c in grid("upstream=fbank,mfcc", "exclude.upstream=MFCC")] == ["fbank"]
    rules = file("seed: [1, 2]\nexclude: [{seed: 2, head: linear}]")
    assert [config.seed for config in grid(rules, "seed=1,3")] == [1, 3]


def test_a_preset_yields_to_typed_keys_but_an_own_file_is_held_to_its_own(capsys):
    assert {config.head for config in grid("headline", "head=gmm")} == {"gmm"}
    assert "train.lr is not used" in capsys.readouterr().err
    assert len(expand_grid(gather(["demo", "data=corpus.csv", "head=chance"], {})).configs) == 3
    own = file("train: {epochs: 3}")
    with pytest.raises(UserError, match=r"train\.epochs is not used"):
        grid(own, "head=gmm")
    assert grid(own, "head=gmm", "train.epochs=null")[0].head == "gmm"


@pytest.mark.parametrize("name", ["format-1-kinds/fitted", "format-1-kinds/lyrics"])
def test_a_stored_config_is_not_stopped_by_its_placeholders(name):
    stored = FIXTURES / name / "config.yaml"
    for path in (stored, shutil.copy(stored, "copy.yaml")):
        settings = gather([path], {})
        check_used([(settings, config := resolve(settings))])
        assert (settings["train.epochs"], config.train.epochs) == ("1", None)


def test_the_demo_takes_a_corpus_from_a_file(monkeypatch):
    def refuse(grid):
        raise UserError(asked.append(grid.configs[0][0].data))

    asked = []
    monkeypatch.setattr(experiments, "make_plan", refuse)
    assert (command("demo", file("data: mine.csv")), asked) == (2, ["mine.csv"])


def test_an_option_keeps_its_case_and_finds_its_parameter(toy):
    keys = BASE | {"data": toy, "head": f"{file(SIZED, 'sized.py')}:Sized", "train.epochs": 1}
    result = run(keys, "head_options.K=8", "head_options.k=2", "head_options.numheads=3")
    assert result["config"]["head_options"] == {"K": "8", "k": "2", "numHeads": "3"}
    plain = run(keys)["training"]["trained_parameters"]
    assert result["training"]["trained_parameters"] - plain == 823 - 111
    assert run(Path(result["run_dir"], "config.yaml")) == result
    assert predict(result["run_dir"], CLIP)[0]["language"] in result["data"]["languages"]
    with pytest.raises(UserError, match="numHeads is given twice"):
        run(keys, "head_options.numheads=3", "head_options.numHeads=2")


@pytest.mark.parametrize("count", [100, 1200])
def test_a_long_argument_works(count, capsys):
    seeds = ",".join(map(str, range(count)))
    assert [config.seed for config in grid(f"seed={seeds}")] == list(range(count))
    assert command("run", "data=corpus.csv", "upstream=fbank", f"seed={seeds}") == 2
    assert "is a list" in capsys.readouterr().err
    deep = Path(*["d" * 90] * 3)
    assert command("fuse", LINEAR, f"out={deep}", "--json") == 0
    assert Path(json.loads(capsys.readouterr().out)["run_dir"]).parent == deep.absolute()
    for use in (run, lambda name: predict(LINEAR, name)):
        with pytest.raises(UserError, match=r"not key=value|There is no file"):
            use(seeds)
    for use in (fuse, attribute):
        with pytest.raises(UserError, match="Unknown key"):
            use(LINEAR, seed=seeds)
