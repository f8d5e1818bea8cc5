"""Request limits, disconnects, API keys and log redaction."""

import socket
from contextlib import ExitStack, suppress

import pytest

from srcmtm.runtime.batching import iter_batches
from srcmtm.serving import admission, server
from tests.support.servers import PAIR, UppercaseTranslator, read_response, run_server, wait_until


def test_oversized_request_is_rejected_before_its_body_is_sent():
    with run_server(UppercaseTranslator(), max_bytes=100) as client:
        connection = client.connect()
        connection.request("POST", "/translate", headers={"Content-Length": str(10**12)})
        response = read_response(connection)
        assert response.status == 413 and "100 bytes" in response.json["error"]
        exact = b"source=en&target=de&q=".ljust(100, b"a")
        for body, status in ((exact, 200), (exact + b"a", 413)):
            assert client.send("POST", "/translate", body).status == status
            assert client.send("POST", "/translate", iter([body[:60], body[60:]])).status == status


def test_full_queue_rejects_immediately_and_recovers():
    with run_server(translator := UppercaseTranslator(worker_count=2), max_queue=2) as client:
        pending = [client.start_request("wait"), client.start_request("wait")]
        wait_until(lambda: len(translator.batches) == 2)
        rejection = client.translate("a")
        assert (rejection.status, rejection.headers["Retry-After"]) == (429, "1")
        assert client.send("GET", "/health").status == 200
        translator.gate.set()
        assert [read_response(connection).json for connection in pending] == [
            {"translatedText": "WAIT"}
        ] * 2
        statuses = [client.translate(text).status for text in ("bad", "crash", "bad", "a")]
        assert statuses == [400, 500, 400, 200]


def test_large_requests_leave_capacity_for_small_ones():
    large, count = "wait " * 1980, admission.MAX_LARGE_REQUESTS
    with run_server(
        translator := UppercaseTranslator(worker_count=count), max_bytes=10_000
    ) as client:
        pending = [client.start_request(large) for _ in range(count)]
        wait_until(lambda: len(translator.batches) == count)
        assert [client.translate(text).status for text in (large, "a" * 2000)] == [429, 200]
        translator.gate.set()
        assert {read_response(connection).status for connection in pending} == {200}
        assert client.translate(large).status == 200


def test_large_request_is_cancelled_on_disconnect():
    with run_server(translator := UppercaseTranslator(), max_queue=1) as client:
        connection = client.start_request(["wait"] * 10_000)
        wait_until(lambda: translator.batches)
        connection.close()
        wait_until(lambda: client.translate("a").status == 200)
        translator.gate.set()
        assert client.translate(["next"] * 10_000).status == 200
    assert sum(batch.count("wait") for batch in translator.batches) < 1000


def test_stalled_request_times_out(monkeypatch):
    monkeypatch.setattr(admission, "BODY_TIMEOUT_SECONDS", 0.05)
    with run_server(UppercaseTranslator()) as client:
        connection = client.connect()
        connection.request("POST", "/translate", "q=", {"Content-Length": "10"})
        assert read_response(connection).status == 408


@pytest.mark.parametrize("path", ["/translate", "/detect", "/translate_file"])
def test_api_key_is_required_on_every_text_route(path):
    with run_server(translator := UppercaseTranslator(), api_key="right") as client:
        keys = (None, 400), ("righ", 403), ("right ", 403), ("\ud800", 403), (["right"], 400)
        for key, status in keys:
            response = client.post(path, q="a", api_key=key, **PAIR)
            assert response.status == status and "key" in response.json["error"]
        assert not translator.batches
        assert (
            client.post_multipart(path, ("a.txt", b"a"), q="a", api_key="right", **PAIR).status
            == 200
        )


def test_log_contains_no_request_text(capfd):
    private = "private"
    with run_server(UppercaseTranslator()) as client:
        assert client.send("POST", f"/translate?q={private}&source=en&target=de").status == 200
        crash = client.translate(f"crash {private}")
        assert crash.status == 500 and private not in crash.json["error"]
        form = (
            f"--e\r\nContent-Disposition: form-data; name=q\r\nContent-Transfer-Encoding: {private}"
        )
        headers = {"Content-Type": "multipart/form-data; boundary=e"}
        assert client.send("POST", "/translate", f"{form}\r\n\r\na\r\n--e--", headers).status == 400
        with socket.create_connection(client.address) as raw:
            raw.sendall(f"{private}\r\n\r\n".encode())
            assert raw.recv(100).startswith(b"HTTP/1.1 400")
    log = capfd.readouterr().err
    assert "KeyError" in log and "try_translate" in log and private not in log


class EndlessTranslator(UppercaseTranslator):
    """Decodes `endless` in one call, in batches as Translator does, until it is cancelled."""

    def try_translate(self, texts, **options):
        if "endless" in texts:
            self.runtime.max_batch_rows = 1
            for batch in iter_batches(range(60_000), lambda _: 1, self.runtime):
                self.batches.append(batch)
                self.gate.wait(0.001)
            self.gate.set()
        return super().try_translate(texts, **options)


def test_running_text_is_cancelled_on_disconnect():
    with run_server(translator := EndlessTranslator()) as client:
        connection = client.start_request("endless")
        wait_until(lambda: translator.batches)
        connection.close()
        assert client.translate("a").status == 200  # The only worker is free again.
        assert not translator.gate.is_set()


def test_shutdown_cancels_requests_after_the_grace_period(monkeypatch, capfd):
    monkeypatch.setattr(server, "GRACE_SECONDS", 0.01)
    with run_server(translator := EndlessTranslator()) as client:
        connection = client.start_request("endless")
        wait_until(lambda: translator.batches)
    assert read_response(connection).status == 503
    assert not translator.gate.is_set() and "CancelledError" not in capfd.readouterr().err


def test_alternatives_count_towards_max_bytes():
    with run_server(UppercaseTranslator(), max_bytes=1100) as client:
        assert client.translate("a" * 100, alternatives=10).status == 200
        response = client.translate("a" * 101, alternatives=10)
        assert response.status == 413 and "100 bytes" in response.json["error"]


def open_socket(client, stack, data=b""):
    connection = stack.enter_context(socket.create_connection(client.address, timeout=30))
    connection.sendall(data)
    return connection


def read_until_closed(connection):
    data = bytearray()
    with suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 16):
            data += chunk
    return data


def test_partly_received_bodies_count_towards_the_capacity():
    head = b"POST /translate HTTP/1.1\r\nHost: a\r\nContent-Length: 10000\r\n\r\n"
    with run_server(UppercaseTranslator(), max_bytes=10_000) as client:
        with ExitStack() as stack:
            for _ in range(admission.MAX_LARGE_REQUESTS):
                open_socket(client, stack, head + b"a" * 9999)
            assert client.translate("a").status == 200
            assert open_socket(client, stack, head + b"a" * 9999).recv(12) == b"HTTP/1.1 429"
        wait_until(lambda: client.translate("a" * 9000).status == 200)


def test_oversized_header_is_rejected_before_its_end():
    with run_server(UppercaseTranslator()) as client, ExitStack() as stack:
        head = b"GET /health HTTP/1.1\r\nName: ".ljust(server.MAX_HEADER_BYTES + 1, b"a")
        assert open_socket(client, stack, head).recv(12) == b"HTTP/1.1 400"


@pytest.mark.parametrize("data", [b"", b"GET /hea", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nGET"])
def test_idle_connection_is_closed(monkeypatch, data):
    with run_server(UppercaseTranslator()) as client, ExitStack() as stack:
        monkeypatch.setattr(server, "FIRST_HEADER_SECONDS", 0.2)
        monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.05)
        response = read_until_closed(open_socket(client, stack, data))
        assert response.count(b"200 OK") == data.count(b"Host")


def test_oldest_idle_connection_is_evicted_at_the_limit(monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 4)
    monkeypatch.setattr(server, "FIRST_HEADER_SECONDS", 600)
    with run_server(translator := UppercaseTranslator()) as client, ExitStack() as stack:
        busy = client.start_request("wait")
        wait_until(lambda: translator.batches)
        idle = [open_socket(client, stack) for _ in range(10)]
        assert client.send("GET", "/health").status == 200
        assert [read_until_closed(connection) for connection in idle[:7]] == [b""] * 7
        translator.gate.set()
        assert read_response(busy).status == 200


def test_request_with_h2c_upgrade_is_answered(capfd):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    with run_server(UppercaseTranslator()) as client:
        response = client.send("POST", "/translate", "q=a&source=en&target=de", headers)
    assert response.json == {"translatedText": "A"} and not capfd.readouterr().err
