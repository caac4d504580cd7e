"""Downloads, against a stand-in for the Hub on loopback."""

import time

import pytest

from lidbench.upstreams import locate, resolve
from lidbench.upstreams.sources import pending_download
from lidbench.upstreams.sources.located import UnavailableError

NEEDED = ["config.json", "model.safetensors", "preprocessor_config.json"]
LISTED = [*NEEDED, "pytorch_model.bin", "checkpoint_best.pt", "faiss.index"]


@pytest.fixture
def hub(hub):
    hub.files = dict.fromkeys(LISTED, b"{}")
    return hub


def fetch():
    return locate(resolve("hf:lab/model"))


def test_only_the_needed_files_are_downloaded_and_then_the_hub_is_never_asked(hub):
    first = fetch()
    assert hub.downloads() == NEEDED
    hub.fault, hub.requests = ("hang", ""), []
    assert (fetch().fingerprint, first.revision, hub.requests) == (
        first.fingerprint,
        hub.commit,
        [],
    )


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ((401, ""), "unknown or private.*hf auth login"),
        ((404, "RepoNotFound"), "Check the id"),
        ((404, "RevisionNotFound"), "no such revision"),
        ((403, "GatedRepo"), "Accept its terms"),
        ((403, ""), "rights of your token"),
        ((429, ""), "Wait some minutes"),
        ((500, ""), "HTTP 500.*Try again later"),
        (("hang", ""), "timed out.*Check the network"),
        (("closed", ""), "refused.*Check the network"),
    ],
)
def test_each_refusal_gets_its_own_advice_quickly(hub, fault, advice):
    hub.fault, started = fault, time.monotonic()
    if fault[0] == "closed":
        hub.shutdown()
        hub.server_close()
    with pytest.raises(UnavailableError, match=f"Could not fetch lab/model.*{advice}"):
        fetch()
    assert time.monotonic() - started < 8


@pytest.mark.parametrize("name", NEEDED)
def test_a_broken_download_is_not_taken_for_whole_and_is_continued(hub, name):
    hub.fault, hub.faulty_file = (403, "GatedRepo"), name
    with pytest.raises(UnavailableError, match="gated"):
        fetch()
    assert pending_download(resolve("hf:lab/model"))
    hub.fault = 200, ""
    assert fetch().revision == hub.commit
    assert [hub.requests.count(("GET", needed)) for needed in NEEDED] == [1, 1, 1]
