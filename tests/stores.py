"""Remote stores on loopback: a real S3 server, and a stand-in for WebHDFS."""

import contextlib
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from tests.support import free_port, program, running, until

SECRET = "dummy-secret-key"


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The `storage_options` of a SeaweedFS server that has the bucket `lab`."""
    import s3fs

    weed, folder = program("weed"), tmp_path_factory.mktemp("s3")
    keys = {"accessKey": "dummy", "secretKey": SECRET}
    user = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    usage = subprocess.run([weed, "server", "-h"], capture_output=True, text=True).stderr
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    unused = {name: 0 for name in ("s3.port.iceberg", "s3.port.lance") if f"-{name}" in usage}
    flags = {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": folder, **ports, **unused}
    flags |= {"master.telemetry": "false", "s3.config": folder / "users.json"}
    flags |= {"master.volumeSizeLimitMB": 16, "volume.max": 40, "master.raftHashicorp": "true"}
    options = {"key": "dummy", "secret": SECRET}
    options["endpoint_url"] = f"http://127.0.0.1:{ports['s3.port']}"
    command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    with running(*command, cwd=folder, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL):
        store = s3fs.S3FileSystem(**options)

        def writable():
            with contextlib.suppress(Exception):
                store.makedirs("lab", exist_ok=True)
                store.pipe("lab/ready", b"yes")
                return True

        until(writable, 90)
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
