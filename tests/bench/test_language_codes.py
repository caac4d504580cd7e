"""`no`, `nan` and `na` are Norwegian, Min Nan and Nauruan, wherever they are typed."""

from pathlib import Path

import polars as pl
import pytest
from helpers import toy_rows

from lidbench import upstreams
from lidbench.bench import predict, sweep
from lidbench.bench.config.arguments import gather
from lidbench.bench.config.resolution import resolve
from lidbench.tasks.manifest.reader import read_manifest

TYPED = {"deu": "no", "eng": "nan", "fra": "na"}
STANDARD = {"no": "nor", "nan": "nan", "na": "nau"}


def test_from_every_kind_of_manifest_to_scores_predictions_and_the_page(tmp_path):
    table = pl.DataFrame(toy_rows(tmp_path)).with_columns(pl.col("language").replace(TYPED))
    table.write_csv("m.csv")
    table.write_ndjson("m.jsonl")
    table.write_parquet("m.parquet")
    for name in ("m.csv", "m.jsonl", "m.parquet"):
        languages = read_manifest(Path(name)).clips["language"]
        assert languages.equals(table["language"].replace(STANDARD))

    found = sweep(data="m.csv", upstream="fbank")
    (result,) = found["runs"]
    scores = pl.read_parquet(Path(result["run_dir"], "scores", "test.parquet"))
    assert set(scores["language"]) == set(scores["predicted"]) == set(STANDARD.values())
    heard = predict(result["run_dir"], [f"{folder}/test0.wav" for folder in TYPED])
    assert [clip["language"] for clip in heard] == list(STANDARD.values())
    pages = Path(found["leaderboard"]).parent.rglob("*.html")
    site = "".join(page.read_text(encoding="utf-8") for page in pages)
    assert all(f">{code}<" in site for code in STANDARD.values())


@pytest.mark.parametrize("code", STANDARD)
def test_in_configs_arguments_and_cards(code, toy):
    Path("run.yaml").write_text(f"mono: {code}\ntest_sets:\n  {code}: {toy}\n")
    common = {"task": "ml-superb-mono-10min", "data": toy, "upstream": "fbank"}
    for arguments in (["run.yaml"], [f"mono={code}", f"test_sets.{code}={toy}"]):
        config = resolve(gather(arguments, common))
        assert (config.mono, list(config.test_sets)) == (code, [code])
        assert config.target.language == STANDARD[code]
    Path("card.yaml").write_text(f"name: {code}\nsource: hf:org/model\nlanguages: [{code}]\n")
    card = upstreams.resolve("card.yaml")
    assert (card.name, card.languages) == (code, code)
