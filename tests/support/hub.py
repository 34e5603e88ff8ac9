"""A stand-in for the Hub on loopback."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path, folder = self.path.partition("?")[0], self.server.folder
        self.server.seen.append(path)
        status, headers, body = 404, {"X-Error-Code": "RepoNotFound"}, b"{}"
        if "/api/models/meta-llama/" in path or "/api/models/me/tiny" in path:
            files = [{"rfilename": file.name, "size": file.stat().st_size} for file in folder.iterdir()]
            files += [{"rfilename": name, "size": 10**13} for name in self.server.copies]
            status, headers, body = 200, {}, json.dumps({"id": "x", "sha": COMMIT, "siblings": files}).encode()
        elif path.startswith("/meta-llama/") and self.headers["Authorization"] != "Bearer right":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif "/resolve/" in path and path.split("/")[-1] not in self.server.broken:
            body = (folder / path.split("/")[-1]).read_bytes()
            status, headers = 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # a client may want only the beginning
                self.wfile.write(body)

    do_HEAD = do_GET


@contextlib.contextmanager
def serving_hub(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.seen, server.broken, server.copies = folder, [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
