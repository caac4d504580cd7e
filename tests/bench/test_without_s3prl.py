import os
import subprocess
import sys

SCRIPT = """
import sys
from lidbench.bench import run
from lidbench.upstreams.registry import cards
print("fbank" in cards(), run(data=sys.argv[1], upstream="fbank")["metrics"]["test"]["accuracy"])
"""


def test_listing_and_a_whole_fbank_run_need_neither_s3prl_nor_torchcodec(toy, tmp_path):
    (broken := tmp_path / "broken").mkdir()
    for name in ("s3prl", "torchcodec"):
        (broken / f"{name}.py").write_text("raise AttributeError('set_audio_backend')")
    paths = os.pathsep.join(filter(None, [str(broken), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, "-c", SCRIPT, toy], os.environ | {"PYTHONPATH": paths}
    assert subprocess.check_output(command, env=environment, text=True) == "True 1.0\n"
