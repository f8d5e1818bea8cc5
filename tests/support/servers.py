"""A real server on a free loopback port, with a real translator or an upper-casing fake."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

from srcmtm.common.errors import SrcmtmError
from srcmtm.serving.admission import AdmissionRules
from srcmtm.serving.api import create_app
from srcmtm.serving.batching import RequestBatcher
from srcmtm.serving.languages import LanguagePair
from srcmtm.serving.server import Server, get_url, open_listener
from srcmtm.translation.results import Hypothesis, Translation

PAIR = {"source": "en", "target": "de"}
TIMEOUT_SECONDS = 60


class UppercaseTranslator:
    """Rejects `bad`, raises on `crash…`, and blocks on `wait…` until `gate` is set."""

    def __init__(self, worker_count=1):
        self.runtime = SimpleNamespace(
            worker_count=worker_count, disable_intra_op_threads=lambda: None
        )
        self.gate, self.batches, self.options = threading.Event(), [], []

    def try_translate(self, texts, **options):
        self.batches.append(texts)
        self.options.append(options)
        if any(text.startswith("wait") for text in texts):
            assert self.gate.wait(TIMEOUT_SECONDS)
        if any(text.startswith("crash") for text in texts):
            raise KeyError(texts)
        return [SrcmtmError("it is bad") if text == "bad" else text.upper() for text in texts]

    def translate_detailed(self, texts, nbest, **options):
        """A text has as many hypotheses as it has characters."""
        return [
            Translation(error=str(text))
            if isinstance(text, SrcmtmError)
            else Translation(
                text=text,
                hypotheses=[
                    Hypothesis(text + "!" * n, 0, []) for n in range(min(nbest, len(text)))
                ],
            )
            for text in self.try_translate(texts, **options)
        ]


class Client:
    def __init__(self, url):
        self.url, self.address = url, (urlsplit(url).hostname, urlsplit(url).port)

    def connect(self):
        return http.client.HTTPConnection(*self.address, timeout=TIMEOUT_SECONDS)

    def send(self, method, path, body=None, headers=None):
        with closing(self.connect()) as connection:
            connection.request(method, path, body, headers or {})
            return read_response(connection)

    def post(self, path, **parameters):
        return self.send("POST", path, json.dumps(parameters), {"Content-Type": "application/json"})

    def translate(self, q, **parameters):
        return self.post("/translate", q=q, **PAIR | parameters)

    def start_request(self, q):
        """Sends a request, and returns its connection without waiting for the response."""
        connection = self.connect()
        body = json.dumps({"q": q, **PAIR})
        connection.request("POST", "/translate", body, {"Content-Type": "application/json"})
        return connection

    def post_multipart(self, path, file=None, **fields):
        entries = [(f'name="{name}"', value.encode()) for name, value in fields.items()]
        entries += [(f'name="file"; filename="{file[0]}"', file[1])] if file else []
        part_header = "--edge\r\nContent-Disposition: form-data; {}\r\n\r\n"
        body = b"".join(
            part_header.format(disposition).encode() + data + b"\r\n"
            for disposition, data in entries
        )
        headers = {"Content-Type": "multipart/form-data; boundary=edge"}
        return self.send("POST", path, body + b"--edge--\r\n", headers)

    def download(self, response):
        url = response.json["translatedFileUrl"]
        assert url.startswith(f"{self.url}/download_file/")
        return self.send("GET", url.removeprefix(self.url))


def read_response(connection):
    with closing(connection):
        response = connection.getresponse()
        body, is_json = response.read(), response.getheader("Content-Type") == "application/json"
    return SimpleNamespace(
        status=response.status,
        headers=response.headers,
        body=body,
        json=is_json and json.loads(body),
    )


@contextmanager
def run_server(translator, languages=("en", "de"), origins=(), decoding=None, **rules):
    """`translator` may also be a mapping from language pairs to translators."""
    rules = AdmissionRules(**{"max_bytes": 1 << 20, "max_queue": 512} | rules)
    translators = translator if isinstance(translator, dict) else {languages: translator}
    batchers = {
        LanguagePair(*pair): RequestBatcher(translator, decoding or {})
        for pair, translator in translators.items()
    }
    app = create_app(batchers, rules, origins)
    with open_listener("127.0.0.1", 0) as listener:
        server, client = Server(app, listener), Client(get_url(listener))
        thread = threading.Thread(target=server.run_until_stopped)
        thread.start()
        try:
            assert client.send("GET", "/health").json == {"status": "ok"}
            yield client
        finally:
            server.stop()
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
