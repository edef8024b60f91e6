"""The client of `engine=server`, against a small HTTP server that the tests run."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from wakman.engines.server_client import BusyServerError, ServerClient
from wakman.errors import WakmanError


class Handler(BaseHTTPRequestHandler):
    """Streams one token and then waits for the client, or answers with the status in the path."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append((self.path, self.headers["X-Wakman-Token"]))
        body = json.dumps({"error": {"message": "the cause"}}).encode()
        self.send_response(int(self.path.split("/")[1]))
        self.send_header("Location", "/200/elsewhere")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        event = b'data: {"choices": [{"token_ids": [7]}]}\n\n'
        self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
        self.rfile.read()
        self.server.closed.set()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("WAKMAN_ADMIN_TOKEN", "secret")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.closed = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "kind"), [(307, WakmanError), (409, BusyServerError), (500, WakmanError)]
)
def test_the_token_goes_once_to_the_given_url_and_to_no_proxy(server, monkeypatch, status, kind):
    for name in ("http_proxy", "all_proxy"):  # A proxy would be asked for the whole URL.
        monkeypatch.setenv(name, server.url)
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(kind, match=f"HTTP {status}: the cause"):
        ServerClient(f"{server.url}/{status}/v1/").control()
    assert server.seen == [(f"/{status}/v1/wakman", "secret")]


def test_hanging_up_ends_a_stream_at_both_ends(server):
    client, started = ServerClient(server.url), threading.Event()
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(client.complete, "m", [1], 9, started.set)
        assert started.wait(10)
        client.hang_up()
        with pytest.raises(WakmanError, match="no usable answer"):
            reply.result(10)
    assert server.closed.wait(10)
