"""Loading by name, from a local mock of the hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.runs import ENVIRONMENT, run_cli

COMMIT = "1" * 40


@pytest.fixture
def hub(trained, tmp_path):
    files = {path.name: path.read_bytes() for path in (trained / "model").iterdir()}
    files["weights.bin"], requested_paths = b"a pickle", []

    class HubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            listing = [
                {"type": "file", "path": n, "size": len(c), "oid": COMMIT} for n, c in files.items()
            ]
            model_info = {
                "id": "owner/en-de",
                "sha": COMMIT,
                "siblings": [{"rfilename": name} for name in files],
            }
            body = files.get(self.path.rpartition("/")[2], b"")
            if "other/t5" in self.path and self.path.endswith("config.json"):
                body = b'{"model_type": "t5"}'
            body = body or json.dumps(listing if "/tree/" in self.path else model_info).encode()
            self.send_response(404 if "typo" in self.path else 200)
            headers = {
                "Content-Length": len(body),
                "X-Repo-Commit": COMMIT,
                "ETag": hashlib.sha1(body).hexdigest(),
            }
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        environment = {
            name: value for name, value in ENVIRONMENT.items() if not name.startswith("HF_")
        }
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "no_proxy": "127.0.0.1",
        }
        yield (
            requested_paths,
            lambda name, **variables: run_cli(
                "translate",
                "--model",
                name,
                input=b"The dog sees the cat.",
                env=environment | variables,
                cwd=tmp_path,
            ),
        )
        server.shutdown()


@pytest.mark.parametrize(("suffix", "revision"), [("", "main"), ("@v1.0", "v1.0")])
def test_model_loads_by_hub_name(hub, suffix, revision):
    requested_paths, translate = hub
    assert translate(f"owner/en-de{suffix}").stdout == b"Der Hund sieht die Katze.\n"
    downloads = [path for path in requested_paths if "/resolve/" in path]
    assert downloads[0] == f"/owner/en-de/resolve/{revision}/config.json"
    assert all(COMMIT in path for path in downloads if "config.json" not in path)
    assert not any("weights.bin" in path for path in requested_paths)


def test_downloaded_model_loads_offline(hub):
    requested_paths, translate = hub
    online = translate("owner/en-de@v1.0")
    requested_paths.clear()
    offline = translate("owner/en-de@v1.0", HF_HUB_OFFLINE="1")
    assert (offline.returncode, offline.stdout, requested_paths) == (0, online.stdout, [])


def test_download_is_announced_and_a_cached_model_is_not(hub):
    _, translate = hub
    assert b"downloading owner/en-de from Hugging Face\n" in translate("owner/en-de").stderr
    assert b"downloading" not in translate("owner/en-de").stderr


@pytest.mark.parametrize("path", ["runs/en-de", "models/en-de@2", "Checkpoints/best"])
def test_usual_directory_name_is_a_path_even_if_it_is_missing(hub, path):
    requested_paths, translate = hub
    assert translate(path).stderr.decode() == f"srcmtm: there is no model directory {path}\n"
    assert requested_paths == []


def test_foreign_model_is_rejected_before_its_weights_are_downloaded(hub):
    requested_paths, translate = hub
    assert b"other/t5 has an unsupported architecture" in translate("other/t5").stderr
    assert {path.rpartition("/")[2] for path in requested_paths if "other/t5" in path} == {
        "config.json"
    }


def test_unknown_name_is_reported_and_local_path_is_not_requested(hub, tmp_path):
    requested_paths, translate = hub
    (tmp_path / "mine").mkdir()
    assert (translate("mine/typo").stderr, requested_paths) == (
        b"srcmtm: there is no model directory mine/typo\n",
        [],
    )
    assert (
        translate("owner/typo")
        .stderr.splitlines()[-1]
        .startswith(b"srcmtm: there is no model directory owner/typo, and Hugging Face")
    )
