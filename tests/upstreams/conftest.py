"""A stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api


class Handler(BaseHTTPRequestHandler):
    """Serves `files` as the repository `repo`."""

    def do_GET(self):
        hub, name = self.server, self.path.partition("/resolve/")[2].partition("/")[2]
        hub.requests.append((self.command, name))
        status, code = hub.fault if hub.faulty_file in (None, name) else (200, "")
        if f"/{hub.repo}/" not in f"{self.path.partition('?')[0]}/":
            status, code = 404, "RepoNotFound"
        if status == "hang":
            hub.ended.wait(10)
            return
        siblings = [{"rfilename": listed} for listed in hub.files]
        listing = json.dumps({"id": hub.repo, "sha": hub.commit, "siblings": siblings})
        body = hub.files[name] if name else listing.encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", f'"{hashlib.sha1(name.encode() + body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    repo, commit = "lab/model", "c0ffee" + "0" * 34
    fault, faulty_file = (200, ""), None

    def serve(self, repo, folder, others=()):
        self.repo, self.files = repo, {path.name: path.read_bytes() for path in folder.iterdir()}
        self.files |= dict.fromkeys(others, b"not wanted")

    def downloads(self):
        return sorted(name for verb, name in self.requests if verb == "GET" and name)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub(("127.0.0.1", 0), Handler)
    server.files, server.requests, server.ended = {}, [], threading.Event()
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
