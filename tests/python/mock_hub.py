"""A model hub on loopback, with a second server as the storage host that large files redirect to."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

MODEL = "owner/model"


def is_large(name):
    return name.endswith(".safetensors")


def etag(name, content):
    if is_large(name):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        hub.requests.append((self.server is hub.storage, self.command, unquote(self.path), self.headers))
        if self.server is hub.storage:
            if hub.gate:
                hub.gate.wait(30)
            commit, name = self.path[1:].split("/", 1)
            self.send_content(
                hub.commits[commit][unquote(name)], {}, hub.faults.pop(0) if hub.faults else None
            )
        elif hub.limits:
            self.reply(429, hub.limits.pop(0))
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, {"X-Error-Code": "GatedRepo", "X-Error-Message": self.headers["Authorization"]})
        elif self.path.startswith("/owner/renamed/"):
            self.reply(307, {"Location": self.path.replace("/renamed/", "/model/")})
        elif not self.path.startswith(f"/{MODEL}/"):
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        else:
            self.resolve(hub, *map(unquote, self.path.split("/", 5)[3:]))

    do_HEAD = do_GET

    def resolve(self, hub, route, revision, name):
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if name not in hub.commits[commit]:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = hub.commits[commit][name]
        tag = f'"{etag(name, content)}"'
        described = {"X-Repo-Commit": commit, "X-Linked-Etag": tag} | hub.headers
        if is_large(name):
            location = f"{hub.address(hub.storage)}/{commit}/{quote(name)}"
            return self.reply(
                302, {"Location": location, "X-Linked-Size": len(content)} | described | hub.large_headers
            )
        if route == "resolve":
            return self.reply(307, {"Location": f"/{MODEL}/cached/{commit}/{quote(name)}"} | described)
        return self.send_content(content, {"X-Repo-Commit": commit, "ETag": tag}, None)

    def send_content(self, content, headers, fault):
        if fault == "busy":
            return self.reply(503, {})
        if fault == "damage":
            content = content[::-1]
        status = 200
        if self.headers["Range"] and fault != "ignore range":
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            if start >= len(content):
                return self.reply(416, {})
            headers = headers | {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"}
            status, content = 206, content[start:]
        headers = headers | {"Content-Length": len(content)}
        return self.reply(status, headers, content[: len(content) // 2] if fault == "cut" else content)

    def reply(self, status, headers, body=b"not the file"):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class MockHub:
    def __init__(self, tls=None):
        self.commits, self.refs, self.token = {}, {}, None
        self.headers = {}  # replace the hub's own
        self.large_headers = {}  # likewise, for the weights alone
        self.faults = []  # what goes wrong with each of the storage host's next answers
        self.limits = []  # the headers of the 429s with which the hub answers first
        self.gate = None  # a barrier that the storage host's answers wait at
        self.requests = []  # (to storage, method, path, headers)
        self.scheme = "https" if tls else "http"
        self.front, self.storage = self.serve(tls), self.serve(tls)

    def serve(self, tls):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub = self
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    def address(self, server):
        return f"{self.scheme}://127.0.0.1:{server.server_port}"

    def publish(self, files, revision="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit], self.refs[revision] = files, commit
        return commit

    def downloads(self):
        """The names of the files whose bytes were asked for since the last call."""
        names = {path.rsplit("/", 1)[1] for _, method, path, _ in self.requests if method == "GET"}
        self.requests.clear()
        return names

    def close(self):
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()
