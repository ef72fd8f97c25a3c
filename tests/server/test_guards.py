"""Access, limits, and what happens when a client or the device fails."""

import gzip
import http.client
import json
import signal
import sys
import time

import pytest
from starlette.datastructures import Headers

from clinfer.server.access import Access
from clinfer.server.models import named
from clinfer.server.refusals import RefusalError
from tests.support.commands import TIME_CAP, assert_refused, clinfer, wait_until
from tests.support.decoders import BEGIN, byte_ids
from tests.support.servers import greedy, serving, text_of

KEY = {"Authorization": "Bearer sesame"}
ROUTE, SECRET = "/v1/completions", "Nobody may read this"
ASKED = {"prompt": SECRET, "max_tokens": 8}
ANSWER = text_of(greedy(byte_ids(BEGIN, SECRET.encode()), 8))
ENDLESS = {"prompt": "a", "max_tokens": 300, "logit_bias": {"65": 100}, "presence_penalty": 0.1}
# While a file "slow" exists each step is delayed, and while "broken" does the driver fails.
PRELUDE = """
import os, time
from clinfer.errors import DeviceError
from clinfer.runtime.stream import Stream
def finish(self, usual=Stream.finish):
    time.sleep(0.2 * os.path.exists({0!r} + "/slow"))
    if os.path.exists(once := {0!r} + "/broken-once"):
        os.remove(once)
        raise DeviceError("the device is out of memory")
    if os.path.exists({0!r} + "/broken"):
        raise DeviceError("the OpenCL driver failed")
    return usual(self)
Stream.finish = finish
"""
LIMITS = {"JSON": 50_000, "BODY": 100_000, "HELD": 150_000, "SCHEMA": 500, "QUEUE": 3, "WAIT": 1}


def guarded_server(folders, switches):
    (switches / "key").write_text("sesame\r\n", "utf-8-sig")
    flags = "--api-key-file", switches / "key", "--allow-origin", "https://app.example/", "--streams", 4
    limits = {f"CLINFER_SERVE_MAX_{name}": str(value) for name, value in LIMITS.items()}
    prelude = PRELUDE.format(str(switches))
    return serving(folders / "chat", *flags, "--cache-tokens", 512, prelude=prelude, headers=KEY, **limits)


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return tmp_path_factory.mktemp("switches")


@pytest.fixture(scope="module")
def guarded(folders, switches):
    with guarded_server(folders, switches) as server:
        yield server
        assert SECRET not in server.log and str(folders) not in server.call("/metrics")[1].decode()


def assert_answers(server, **keywords):
    status, answer = server.call(ROUTE, ASKED, **keywords)
    assert (status, answer["choices"][0]["text"]) == (200, ANSWER)


def test_only_the_health_routes_need_no_key(guarded):
    for header in ("", "Bearer", "Bearer sesam", "Basic sesame", "Bearer sésame"):
        for path in ("/v1/models", "/v2", "/metrics", "/absent"):
            assert guarded.call(path, headers={"Authorization": header})[0] == 401
        assert guarded.call("/v2/health/ready", headers={"Authorization": header})[0] == 200
    assert_answers(guarded)


def test_a_web_page_cannot_reach_it(server, guarded):
    for headers in ({"Host": "evil.example"}, {"Host": "localhost.evil.example:80"}, {"Origin": "null"}):
        assert server.call("/health", headers=headers)[0] == guarded.call(ROUTE, ASKED, headers)[0] == 403
    assert server.call("/health", headers={"Origin": "https://app.example"})[0] == 403
    assert server.call("/health", headers={"Host": "LocalHost:1"})[0] == 200
    response = guarded.begin(ROUTE, ASKED, {"Origin": "https://app.example"}).getresponse()
    assert (response.status, response.headers["access-control-allow-origin"]) == (200, "https://app.example")


def test_the_names_of_a_server_on_a_network():
    access = Access("0.0.0.0", "key", ["*.svc.example"])
    for host in ("192.0.2.7:8000", "[2001:db8::1]", "llm.svc.example", "localhost"):
        access.check_origin(Headers({"host": host}))
    for own, host in ((access, "svc.example.evil.example"), (Access("127.0.0.1"), "192.0.2.7")):
        with pytest.raises(RefusalError):
            own.check_origin(Headers({"host": host}))


def test_a_bad_command_line_is_refused(server, folders, monkeypatch, tmp_path):
    monkeypatch.delenv("CLINFER_API_KEY", raising=False)
    (tmp_path / "key").write_text("\n")
    for arguments, words in [
        (["digits", "--host", "0.0.0.0"], "needs a key"),
        (["digits", "--api-key-file", tmp_path / "key"], "must hold a key"),
        (["digits", "--api-key-file", tmp_path / "absent"], "does not exist"),
        (["digits", "--port", server.port], "cannot listen"),
        (["a=digits", f"a={folders}"], "two models"),
        ([tmp_path / "absent.onnx", "--port", 0], "absent.onnx"),
    ]:
        assert_refused(clinfer("serve", *arguments), words)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert_refused(clinfer("serve", "digits"), "clinfer[serve]")


def test_default_names():
    given = [
        "chat=smollm2/",
        "hf:Xenova/all-MiniLM-L6-v2@main/onnx/model.onnx",
        "a/detector.onnx",
        "b/whisper/",
    ]
    assert list(named(given)) == ["chat", "all-MiniLM-L6-v2", "detector", "whisper"]


def test_limits(guarded):
    def status(body, path=ROUTE, **headers):
        return guarded.call(path, body, {name.replace("_", "-"): x for name, x in headers.items()})[0]

    schema = {"type": "json_schema", "json_schema": {"schema": {"description": "x" * 500}}}
    assert status(ASKED | {"response_format": schema}) == 400
    assert status(ASKED | {"user": json.loads("[" * 64 + "]" * 64)}) == status(b"[" * 40_000) == 400
    assert status(ASKED | {"user": ['[{\\"' * 100, json.loads("[" * 62 + "]" * 62)]}) == 200
    assert status(b" " * 50_001) == status(b" " * 100_001, "/v2/models/chat/infer") == 413
    assert status(gzip.compress(b" " * 10**7), content_encoding="gzip") == 413
    assert status(b"{}", content_length=str(10**12)) == 413
    chunked = guarded.connect()
    chunked.request("POST", ROUTE, iter([b" " * 30_000] * 2), KEY)
    assert chunked.getresponse().status == 413
    with guarded.socket() as flood:
        flood.sendall(b"GET /health HTTP/1.1\r\nX: " + b"x" * 70_000)
        assert flood.recv(100).startswith(b"HTTP/1.1 400")


def test_a_long_chain_of_references_does_not_end_the_server(server):
    for links, status in ((3000, 200), (4000, 400)):
        chain = {f"{n}": {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(links)} | {f"{links}": {}}
        form = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/$defs/0", "$defs": chain}}}
        assert server.call(ROUTE, ASKED | {"response_format": form})[0] == status


def test_bodies_as_clients_send_them(guarded):
    assert guarded.call(ROUTE, json.dumps(ASKED | {"stop": None}).encode("utf-8-sig"))[0] == 200
    assert_answers(guarded, headers={"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"})


def test_slow_clients_are_sent_away(guarded):
    with guarded.socket() as silent, guarded.socket() as halting:
        halting.sendall(b"GET /health HTTP/1.1\r\nHo")
        uploads = [
            guarded.begin("/v2/models/chat/infer", b" " * 90_000, {"Content-Length": "99999"}) for _ in "ab"
        ]
        assert_answers(guarded)
        assert sorted(upload.getresponse().status for upload in uploads) == [408, 429]
        assert silent.recv(1) == halting.recv(1) == b""


@pytest.mark.slow
def test_a_client_that_stops_reading_is_sent_away_and_a_slow_reader_is_not(folders):
    size, part = 48 << 20, 4 << 20  # more than the sockets hold
    tensor = {
        "name": "x",
        "datatype": "FP32",
        "shape": [size // 32, 8],
        "parameters": {"binary_data_size": size},
    }
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    asked = "/v2/models/centred/infer", head + bytes(size), {"Inference-Header-Content-Length": len(head)}
    with serving(folders / "centred.onnx", CLINFER_SERVE_MAX_WAIT="2") as server:
        stalled = server.begin(*asked).getresponse()
        slow, received = server.begin(*asked).getresponse(), 0
        while count := len(slow.read(part)):
            received += count
            time.sleep(0.5)
        assert received > size
        with pytest.raises((ConnectionResetError, http.client.IncompleteRead)):
            stalled.read()


def test_a_full_queue_refuses_and_clients_that_leave_free_their_pages(guarded, switches):
    before = guarded.metric("clinfer_tokens_generated_total")
    (switches / "slow").touch()
    clients = [guarded.begin(ROUTE, ENDLESS | {"stream": n > 0}) for n in range(3)]
    wait_until(lambda: guarded.metric("clinfer_streams_running") == 3)
    status, answer = guarded.call(ROUTE, ASKED)
    assert (status, answer["error"]["type"]) == (429, "rate_limit_error")
    assert guarded.metric("clinfer_cache_tokens_held") > 0
    for client in clients:
        client.close()
    wait_until(
        lambda: guarded.metric("clinfer_cache_tokens_held") == guarded.metric("clinfer_requests_open") == 0
    )
    (switches / "slow").unlink()
    assert guarded.metric("clinfer_tokens_generated_total") - before < 300
    assert_answers(guarded)


def test_a_failure_of_a_working_device_ends_one_request(guarded, switches):
    (switches / "broken-once").touch()
    assert guarded.call(ROUTE, ASKED)[0] == 503 and guarded.call("/health")[0] == 200
    assert_answers(guarded)


@pytest.mark.posix
def test_sigterm_finishes_what_is_running(folders, tmp_path):
    with guarded_server(folders, tmp_path) as server:
        (tmp_path / "slow").touch()
        running = server.begin(ROUTE, ENDLESS)
        wait_until(lambda: server.metric("clinfer_streams_running"))
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not server.accepts())
        (tmp_path / "slow").unlink()
        assert json.load(running.getresponse())["choices"][0]["text"] == "A" * 300
        assert server.process.wait(TIME_CAP) == 0


def test_a_lost_device_makes_it_unready(folders, tmp_path):
    with guarded_server(folders, tmp_path) as server:
        (tmp_path / "slow").touch()
        response = server.begin(ROUTE, ENDLESS | {"stream": True}).getresponse()
        (tmp_path / "broken").touch()
        last = json.loads(response.read().split(b"data: ")[-1])
        assert (response.status, last["error"]["type"]) == (200, "server_error")
        paths = ("/health", "/v2/health/ready", "/v2/models/chat/ready", "/v2/health/live")
        assert [server.call(path)[0] for path in paths] == [503, 503, 503, 200]
        assert server.call(ROUTE, ASKED)[0] == 503 and "device is lost" in server.log
