import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from helpers import tone, write_audio


@pytest.fixture
def source(tmp_path):
    """An empty corpus folder."""
    (tmp_path / "corpus").mkdir()
    return tmp_path / "corpus"


@pytest.fixture
def put(source):
    """Write text into the corpus, or, without text, a tone that no other file has."""
    seeds = iter(range(10**6))

    def write(name, text=None, seconds=0.1, rate=16_000):
        path = source / name
        if text is None:
            return write_audio(path, tone(440, seconds, rate, next(seeds)), rate)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="")
        return path

    return write


@pytest.fixture
def server(monkeypatch):
    """Serves `files` on loopback. A path in `cut` breaks off after that many bytes."""
    state = SimpleNamespace(files={}, cut={}, requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            if self.path not in state.files:
                return self.send_error(404)
            body = state.files[self.path]
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Type", "audio/ogg")
            self.end_headers()
            self.wfile.write(body[: state.cut.get(self.path)])

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        state.url = f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        http.shutdown()
