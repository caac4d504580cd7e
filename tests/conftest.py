import gc
import os
from collections import Counter
from functools import cache, partial
from pathlib import Path
from unittest import mock

import forked_workers
import pytest
from helpers import DEMO, toy_manifest

from lidbench._utils import workers
from lidbench._utils.memory import keep_freed_memory
from lidbench.tasks import audio

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
# Many tests compare bit for bit, or start two ranks on the CPU.
if not os.environ.get("LIDBENCH_TEST_ON_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
USUAL_ENVIRONMENT = dict(os.environ)


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """No test reads the user's cache, writes into the checkout or keeps a registered upstream."""
    monkeypatch.setenv("LIDBENCH_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lidbench.upstreams.registry._registered", {})


@pytest.fixture(autouse=True)
def quick_workers(request, monkeypatch):
    if not request.node.get_closest_marker("fresh_workers"):
        monkeypatch.setattr(workers, "_start", partial(forked_workers.start, USUAL_ENVIRONMENT))


@pytest.fixture(autouse=True, scope="session")
def demo_is_decoded_once():
    """Every test has a cache of its own, and would check the same 15 minutes again."""
    inspect, remembered = audio.inspect, cache(audio.inspect)

    def quickly(path):
        return (remembered if Path(path).is_relative_to(DEMO) else inspect)(str(path))

    with mock.patch.object(audio, "inspect", quickly):
        yield


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    seen = Counter()

    def is_slow(item):
        seen[name := item.nodeid.partition("[")[0]] += 1
        mark = item.get_closest_marker("slow")
        return mark and seen[name] > mark.kwargs.get("after", 0)

    if not config.getoption("--slow"):
        slow = dict.fromkeys(filter(is_slow, items))
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]


def pytest_collection_finish():
    # Each full collection would walk through all of torch and transformers.
    gc.freeze()
    gc.set_threshold(20_000)
    keep_freed_memory()  # as the command does


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """The manifest of a small corpus that tests must not change."""
    return toy_manifest(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def seen(tmp_path, monkeypatch):
    """Returns the lengths of the clips that the spy upstream has had since it was last asked."""
    log = tmp_path / "seen"
    monkeypatch.setenv("SPY_CLIPS", str(log))

    def corpus_clips():
        from lidbench.upstreams.contract import probe_wave

        lengths = list(map(int, log.read_text().split())) if log.exists() else []
        log.unlink(missing_ok=True)
        probe = len(probe_wave())
        return [length for length in lengths if length not in (probe, 2 * probe, probe // 4)]

    return corpus_clips
