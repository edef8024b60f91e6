"""`wakman fetch`, against a server on this machine."""

import gzip
import json
import re
import socket
from functools import partial
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest

from wakman import WakmanError, api
from wakman.inputs import download
from wakman.inputs.public_folder import PublicFolder
from wakman.scripts.main import main
from wakman.traffic.public import catalog
from wakman.traffic.public.catalog import PublicFile, session_source
from wakman.traffic.public.derived import timed_trace, turn_trace
from wakman.traffic.public.sessions import parse_session


def request(t, tokens, out=5, first_id=1, **more):
    ids = list(range(first_id, first_id + tokens // 64))
    return {"t": t, "type": "n", "in": tokens, "out": out, "hash_ids": ids, **more}


def session(*requests):
    return json.dumps({"id": "../../escape", "block_size": 64, "requests": requests}).encode()


SUBAGENT = {"t": 2.5, "type": "subagent", "requests": [request(1, 600, first_id=100)]}
TOO_LONG = {"t": 9, "in": 131_073, "out": 1, "hash_ids": []}
SESSIONS = [
    session(request(0, 1100, 0), SUBAGENT, request(30, 1600, 9000, think_time=99.0)),
    session(request(0, 512), request(4, 520, think_time=1.5), TOO_LONG, request(12, 512)),
    session(TOO_LONG),
    session(request(0, 1024), request(1, 1024, first_id=5, think_time=None)),
]
TIMED = b"""\
{"timestamp": 0, "input_length": 1024, "output_length": 0, "hash_ids": [0, 1]}
{"timestamp": 3500, "input_length": 512, "output_length": 5, "hash_ids": [2]}
{"timestamp": 30000, "input_length": 1536, "output_length": 9000, "hash_ids": [0, 1, 3]}
{"timestamp": 30000, "input_length": 1024, "output_length": 5, "hash_ids": [4, 5]}
{"timestamp": 31000, "input_length": 1024, "output_length": 5, "hash_ids": [6, 7]}
"""
TURNS = b"""\
{"session_id":"trace_0001","timestamp":0,"input_length":1100,"output_length":1,"hash_ids":[0,1]}
{"session_id":"trace_0001","delay":60000,"input_length":1600,"output_length":8192,"hash_ids":[0,1,2]}
{"session_id":"trace_0002","timestamp":30000,"input_length":512,"output_length":5,"hash_ids":[3]}
{"session_id":"trace_0002","delay":1500,"input_length":520,"output_length":5,"hash_ids":[3]}
{"session_id":"trace_0004","timestamp":90000,"input_length":1024,"output_length":5,"hash_ids":[4,5]}
{"session_id":"trace_0004","delay":0,"input_length":1024,"output_length":5,"hash_ids":[6,7]}
"""
MADE_UP = {
    "chat/log.jsonl": ("chat.jsonl", TIMED),
    "weka/sessions/one.json": (session_source(1), SESSIONS[0]),
    "weka/turns.jsonl.gz": (partial(turn_trace, numbers=range(1, 5)), TURNS),
    "weka/timed.jsonl.gz": (partial(timed_trace, numbers=range(1, 9), count=2), TIMED),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path[1:])
        answer = self.server.files.get(self.path[1:], self.server.otherwise)
        if callable(answer):
            answer(self)
        else:
            self.send(answer, "Content-Length", len(answer))

    def send(self, content, *header):
        self.send_response(200)
        self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked = {}, []
        server.otherwise = lambda handler: handler.send_error(404)
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


@pytest.fixture
def made_up(server, monkeypatch):
    files = [PublicFile(name, s, sha256(c).hexdigest()) for name, (s, c) in MADE_UP.items()]
    monkeypatch.setattr(catalog, "FILES", files)
    server.files = {session_source(n): content for n, content in enumerate(SESSIONS, 1)}
    server.files["chat.jsonl"] = TIMED
    return server


def fetch(server, *words):
    server.asked.clear()
    return main(["fetch", f"mirror={server.url}", *words])


def refusal(server, name):
    """The error for one file. It goes past Hydra, which is slow."""
    folder = PublicFolder(Path("traces"), server.url, False, lambda size: None)
    with pytest.raises(WakmanError) as raised:
        folder.provide(PublicFile(name, MADE_UP[name][0], None))
    return str(raised.value)


def content_of(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def written():
    return {path.as_posix() for path in Path().rglob("*") if path.is_file()}


def test_it_derives_each_file_and_gives_the_credit(made_up, capsys):
    assert api.fetch(mirror=made_up.url + "/", out="my traces") == Path("my traces")
    for name, (_, content) in MADE_UP.items():
        assert content_of(Path("my traces", name)) == content
    sources = [f"weka/source/trace_000{number}.json" for number in range(1, 5)]
    assert written() == {f"my traces/{name}" for name in (*MADE_UP, *sources)}
    assert re.search("Qin et al.*Callan Fox.*Apache License 2.0", capsys.readouterr().out, re.S)


@pytest.mark.parametrize(
    ("tokens", "out", "fits"), [(131_000, 72, True), (131_000, 73, False), (131_000, 186, True)]
)
def test_a_reply_counts_against_the_context_but_for_one_published_request(tokens, out, fits):
    requests = parse_session(session(request(0, tokens, out)), "")
    assert bool(timed_trace(lambda number: requests, [1], 1)) == fits


def test_a_second_run_goes_on_where_the_first_stopped(made_up, capsys):
    third = made_up.files.pop(session_source(3))
    assert fetch(made_up) == 2
    assert "trace_0003.json: the server answered HTTP 404" in capsys.readouterr().err
    made_up.files[session_source(3)] = third
    assert fetch(made_up) == 0 and made_up.asked == [session_source(3), session_source(4)]
    assert fetch(made_up, "overwrite=true") == 0 and made_up.asked == []


def test_a_file_that_differs_is_named_and_kept_until_overwrite(made_up, capsys):
    made_up.files[session_source(2)] = session(request(0, 512), TOO_LONG)
    mine = Path("traces/weka/timed.jsonl.gz")
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert fetch(made_up) == 2
    assert "for weka/turns.jsonl.gz, weka/timed.jsonl.gz in traces" in capsys.readouterr().err
    assert mine.read_text() == "mine" and content_of(mine.with_name("turns.jsonl.gz"))
    made_up.files[session_source(2)] = SESSIONS[1]
    assert fetch(made_up, "overwrite=true") == 0
    assert made_up.asked == [session_source(number) for number in range(1, 5)]


def test_a_damaged_source_on_disk_is_named(made_up):
    Path("traces/weka/source").mkdir(parents=True)
    Path("traces/weka/source/trace_0002.json").write_bytes(SESSIONS[1][:50])
    message = refusal(made_up, "weka/turns.jsonl.gz")
    assert re.search("source/trace_0002.json is not JSON.*delete it", message)


BAD_ANSWERS = {
    "HTTP 429": lambda handler: handler.send_error(429),
    "cut off": lambda handler: handler.send(b"{", "Content-Length", 9),
    "was cut off": lambda handler: handler.send(b"9\r\n{", "Transfer-Encoding", "chunked"),
    "silent for 0.2 s": lambda handler: handler.rfile.read(),
    "larger than 9,000 bytes": b" " * 9001,
    "is not JSON": b"<html>Sign in</html>",
    "it lacks 'block_size'": b"{}",
    "block_size is not 64": b'{"block_size": 16}',
    "out is '5', and must be a whole number": session(request(0, 512, "5")),
    "t is nan, and must be a number": session(request(float("nan"), 512)),
}


@pytest.mark.parametrize("cause", BAD_ANSWERS)
def test_a_bad_answer_is_named_and_not_kept(cause, made_up, monkeypatch):
    monkeypatch.setattr(download, "MAX_BYTES", 9000)
    if "silent" in cause:
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.2)
    made_up.files[session_source(1)] = BAD_ANSWERS[cause]
    assert re.search(f"trace_0001.json.*{cause}", refusal(made_up, "weka/turns.jsonl.gz"))
    assert not written()


@pytest.mark.parametrize("name", ["chat/log.jsonl", "weka/sessions/one.json"])
def test_a_web_page_is_not_copied_as_a_trace(name, made_up):
    made_up.files[MADE_UP[name][0]] = b"<html>Sign in</html>"
    assert "is not JSON" in refusal(made_up, name) and not written()


def test_a_bad_mirror_or_folder_is_named(made_up, capsys):
    assert main(["fetch", f"mirror={Path.cwd().as_uri()}"]) == 2
    assert "mirror must start with https://" in capsys.readouterr().err
    Path("traces").touch()
    assert "cannot write traces/chat" in refusal(made_up, "chat/log.jsonl")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        made_up.url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert "no connection" in refusal(made_up, "chat/log.jsonl")


def test_the_published_files_have_the_sums_in_the_catalog(public_traces):
    for file in catalog.FILES:
        assert file.sha256 in (None, sha256(content_of(public_traces / file.name)).hexdigest())


def rows_of(path):
    return [json.loads(line) for line in content_of(path).splitlines()]


def renumbered(rows, start=0):
    """The rows with their own numbering of ids, and with times from `start`."""
    known = {}
    for row in rows:
        time = {"timestamp": row["timestamp"] - start} if "timestamp" in row else {}
        yield row | time | {"hash_ids": [known.setdefault(i, len(known)) for i in row["hash_ids"]]}


def test_the_public_sources_give_the_published_rows(server, public_traces, capsys):
    copied = [file for file in catalog.FILES if isinstance(file.source, str)]
    server.files = {file.source: (public_traces / file.name).read_bytes() for file in copied}
    server.otherwise = session(TOO_LONG)
    assert fetch(server) == 2
    differing = "weka/sessions.jsonl.gz, weka/sessions-tuning.jsonl.gz, weka/agents.jsonl.gz"
    assert f"one for {differing} in" in capsys.readouterr().err

    names = sorted(path.stem for path in public_traces.glob("weka/sessions/*.json"))
    for file in ("weka/sessions.jsonl.gz", "weka/sessions-tuning.jsonl.gz"):
        published = (row for row in rows_of(public_traces / file) if row["session_id"] in names)
        assert rows_of(Path("traces", file)) == list(renumbered(published))

    places = [0, *range(4, 11), *range(12, 18), 19, 20, 23, 24, 26, 27, 28, 89, 90, 95]
    published = rows_of(public_traces / "weka/agents.jsonl.gz")
    derived = rows_of(Path("traces/weka/agents.jsonl.gz"))
    assert len(derived) == 530
    for ours, (name, theirs) in enumerate(zip(names, places, strict=True)):
        requests = parse_session(Path(f"traces/weka/sessions/{name}.json").read_bytes(), name)
        expected = conversation(published, theirs, requests)
        assert len(expected) == len(requests)
        assert conversation(derived, ours, requests) == expected


def conversation(rows, place, requests):
    """Rows name no conversation, so its first blocks are found from times and replies."""
    start = place * 30_000
    marks = {(start + round(each.seconds * 1000), each.output_tokens) for each in requests}
    roots = {r["hash_ids"][0] for r in rows if (r["timestamp"], r["output_length"]) in marks}
    return list(renumbered((row for row in rows if row["hash_ids"][0] in roots), start))
