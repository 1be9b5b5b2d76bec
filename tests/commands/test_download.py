import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from brats_lightning import check
from brats_lightning.datasets.phantoms import create_phantom
from tests.helpers import write_decathlon


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) if server.supports_ranges else 0
        server.offsets.append(start)
        self.send_response(206 if server.supports_ranges else 200)
        self.send_header("Content-Length", str(len(server.content) - start))
        self.end_headers()
        self.wfile.write(server.content[start : server.truncation_offset])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    write_decathlon(tmp_path / "source", {"BRATS_001": create_phantom(0)})
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        tar.add(tmp_path / "source", "Task01_BrainTumour")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.truncation_offset, server.supports_ranges, server.offsets = (
            content.getvalue(),
            None,
            True,
            [],
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run_download(brats, server, md5=None):
    url = f"http://127.0.0.1:{server.server_port}/data.tar"
    return brats("download", "downloads", "--url", url, "--md5", md5 or hashlib.md5(server.content).hexdigest())


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_an_interrupted_download_resumes(server, brats, supports_ranges):
    server.truncation_offset, server.supports_ranges = 300_000, supports_ranges
    run_download(brats, server).assert_error("resume")
    server.truncation_offset = None
    run_download(brats, server).assert_success()
    assert (server.offsets[1] > 0) == supports_ranges
    assert [metadata.case.id for metadata in check("downloads").cases] == ["BRATS_001"]
    run_download(brats, server).assert_error("already exists")


def test_a_wrong_checksum_unpacks_nothing(server, brats, tmp_path):
    run_download(brats, server, md5="f" * 32).assert_error("MD5")
    assert not list((tmp_path / "cwd" / "downloads").iterdir())


@pytest.mark.parametrize(("name", "kind"), [("../../escaped", tarfile.REGTYPE), ("escaped", tarfile.SYMTYPE)])
def test_an_archive_cannot_write_outside_its_directory(server, brats, tmp_path, name, kind):
    content, member = io.BytesIO(), tarfile.TarInfo(name)
    member.type, member.linkname = kind, ".."
    with tarfile.open(fileobj=content, mode="w") as tar:
        tar.addfile(member, io.BytesIO())
    server.content = content.getvalue()
    run_download(brats, server).assert_error("safely")
    assert not list(tmp_path.rglob("escaped"))
