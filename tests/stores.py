"""Remote stores on loopback: a real S3 server, and a stand-in for WebHDFS."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from benchmarks.s3 import s3_server
from tests.support import program


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The `storage_options` of a SeaweedFS server that has the bucket `lab`."""
    with s3_server(program("weed"), tmp_path_factory.mktemp("s3")) as options:
        yield options


@pytest.fixture
def webhdfs(tmp_path):
    """Serves `tmp_path` read-only. Yields its URL and the list of files opened."""
    opened = []

    def status(path):
        kind = "DIRECTORY" if path.is_dir() else "FILE"
        return {"pathSuffix": path.name, "type": kind, "length": path.stat().st_size}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            query = dict(parse_qsl(url.query))
            path = tmp_path / unquote(url.path).removeprefix("/webhdfs/v1").lstrip("/")
            code = 200
            if not path.exists():
                problem = {"exception": "FileNotFoundException", "message": path.name}
                code, body = 404, json.dumps({"RemoteException": problem}).encode()
            elif query["op"] == "OPEN":
                opened.append(path.name)
                body = path.read_bytes()[int(query["offset"]) :][: int(query["length"])]
            elif query["op"] == "LISTSTATUS":
                listed = [status(child) for child in path.iterdir()]
                body = json.dumps({"FileStatuses": {"FileStatus": listed}}).encode()
            else:
                body = json.dumps({"FileStatus": status(path)}).encode()
            self.send_response(code)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"webhdfs://127.0.0.1:{server.server_port}", opened
        server.shutdown()
