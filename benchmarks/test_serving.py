"""`srcmtm serve` against translating a file, with the clients on the same machine."""

import json
import re
import selectors
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, takewhile

import numpy as np
import pytest

from benchmarks.processes import COMMAND
from srcmtm import Translator
from srcmtm.text.lines import read_lines

CLIENT_COUNT = 16
_LENGTH = re.compile(rb"content-length: (\d+)")


@pytest.fixture(scope="module")
def port(require_option):
    command = [*COMMAND, "serve", "--model", require_option("model"), "--port", "0"]
    command += ["--src-lang", "en", "--tgt-lang", "de"]  # They only name the pair for the clients.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        yield int(next(filter(None, map(re.compile(r":(\d+) with").search, server.stderr)))[1])
        server.terminate()


def encode_request(q):
    body = json.dumps({"q": q, "source": "en", "target": "de"}).encode()
    head = "POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def measure_latencies(port, requests, client_count):
    """In seconds. Raw sockets, since an HTTP library would take more CPU time than the server."""
    remaining, seconds = iter(requests), []

    def send_next(connection, state):
        if request := next(remaining, None):
            state[:] = time.perf_counter(), b""
            connection.sendall(request)
        else:
            selector.unregister(connection)
            connection.close()

    with selectors.DefaultSelector() as selector:
        for _ in range(client_count):
            connection = socket.create_connection(("127.0.0.1", port))
            send_next(connection, selector.register(connection, selectors.EVENT_READ, []).data)
        while selector.get_map():
            for (connection, _, _, state), _ in selector.select():
                chunk = connection.recv(1 << 16)
                assert chunk, "the server closed the connection"
                state[1] += chunk
                head, _, body = state[1].partition(b"\r\n\r\n")
                if body and len(body) == int(_LENGTH.search(head)[1]):
                    assert head.startswith(b"HTTP/1.1 200"), body
                    seconds.append(time.perf_counter() - state[0])
                    send_next(connection, state)
    return seconds


def record_latencies(record_metric, name, seconds):
    for statistic, value in zip(
        ("median", "99th percentile"), np.percentile(seconds, [50, 99]), strict=True
    ):
        record_metric(f"{name}, {statistic}, ms", 1000 * value)


def test_throughput_and_latency_of_single_sentences(
    compare_rates, record_metric, require_option, port
):
    lines, translator = read_lines(require_option("text")), Translator.load(require_option("model"))
    requests, rounds = [encode_request(line) for line in lines if line], []

    def serve():
        rounds.append(measure_latencies(port, requests, CLIENT_COUNT))
        return len(requests)

    compare_rates("sentences", serve, {"a file": lambda: len(translator.translate(lines))}, 5, 1)
    record_latencies(record_metric, f"{CLIENT_COUNT} clients", np.concatenate(rounds[1:]))
    record_latencies(record_metric, "1 client", measure_latencies(port, requests[:200], 1))


@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
@pytest.mark.parametrize("separator", ["\n", " "], ids=["lines", "one line"])
def test_latency_during_a_large_request(record_metric, require_option, port, separator):
    lines = [line for line in read_lines(require_option("text")) if line]
    large = encode_request(separator.join(islice(cycle(lines), 2000)))
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(measure_latencies, port, [large], 1)
        small = takewhile(lambda _: not future.done(), map(encode_request, cycle(lines)))
        record_latencies(
            record_metric, "1 client, during 2,000 sentences", measure_latencies(port, small, 1)
        )
    record_metric("the 2,000 sentences, s", future.result()[0])
