"""Downloads, against a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api

from lidbench.upstreams import locate, resolve
from lidbench.upstreams.sources import pending_download
from lidbench.upstreams.sources.located import UnavailableError

COMMIT = "c0ffee" + "0" * 34
NEEDED = ["config.json", "model.safetensors", "preprocessor_config.json"]
LISTED = [*NEEDED, "pytorch_model.bin", "checkpoint_best.pt", "faiss.index"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.requests.append((self.command, name))
        status, code = hub.fault if hub.faulty_file in (None, name) else (200, "")
        if status == "hang":
            hub.ended.wait(10)
            return
        listing = {"id": "lab/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in LISTED]}
        body = (json.dumps(listing) if self.path.startswith("/api/") else name).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.fault, server.faulty_file, server.requests = (200, ""), None, []
    server.ended = threading.Event()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    # The client reads HF_ENDPOINT and its other variables once, on import.
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template}
    settings |= {"HF_HUB_CACHE": str(tmp_path / "hf"), "HF_HUB_ETAG_TIMEOUT": 1}
    settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    yield server
    server.ended.set()
    server.shutdown()
    server.server_close()


def fetch():
    return locate(resolve("hf:lab/model"))


def test_only_the_needed_files_are_downloaded_and_then_the_hub_is_never_asked(hub):
    first = fetch()
    assert sorted(name for verb, name in hub.requests if verb == "GET" and name in LISTED) == NEEDED
    hub.fault, hub.requests = ("hang", ""), []
    assert (fetch().fingerprint, first.revision, hub.requests) == (first.fingerprint, COMMIT, [])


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
    assert fetch().revision == COMMIT
    assert [hub.requests.count(("GET", needed)) for needed in NEEDED] == [1, 1, 1]
