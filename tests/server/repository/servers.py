"""A hub and a bucket on loopback that can be told to fail, for the real clients to talk to."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Server:
    def __init__(self):
        self.url = ""
        self.requests = []
        self.fault = lambda method, path: None
        """May give (status, headers, body) to send in place of the answer."""


class Hub(Server):
    """Holds the repository o/n, whose one branch is main."""

    def __init__(self):
        super().__init__()
        self.commits, self.main = {}, None

    def push(self, files):
        self.main = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def answer(self, path, query):
        match path.split("/")[1:]:
            case ["api", "models", "o", "n", "tree", revision]:
                files = self.commits[self._commit(revision)]
                tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
                return 200, {}, json.dumps(tree).encode()
            case ["api", "models", "o", "n", *rest]:
                commit = self._commit(rest[-1] if rest else "main")
                siblings = [{"rfilename": name} for name in self.commits[commit]]
                return 200, {}, json.dumps({"id": "o/n", "sha": commit, "siblings": siblings}).encode()
            case ["o", "n", "resolve", revision, *name]:
                content = self.commits[commit := self._commit(revision)]["/".join(name)]
                return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content
        return 404, {"X-Error-Code": "RepoNotFound"}, b""

    def _commit(self, revision):
        return self.main if revision == "main" else revision


class Bucket(Server):
    """Holds the bucket b."""

    def __init__(self, objects):
        super().__init__()
        self.objects = objects

    def answer(self, path, query):
        if path.rstrip("/") == "/b" and "list-type" in query:
            rows = "".join(
                f"<Contents><Key>{key}</Key><Size>{len(content)}</Size><ETag>{_tag(content)}</ETag>"
                "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
                for key, content in self.objects.items()
                if key.startswith(query.get("prefix", [""])[0])
            )
            return 200, {}, f"<ListBucketResult>{rows}</ListBucketResult>".encode()
        if not path.startswith("/b/") or (content := self.objects.get(path.removeprefix("/b/"))) is None:
            return 404, {}, b""
        return 200, {"ETag": _tag(content), "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"}, content


def _tag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


@contextmanager
def running(server):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            path = unquote(url.path)
            server.requests.append((self.command, path))
            status, headers, body = server.fault(self.command, path) or server.answer(path, parse_qs(url.query))
            self.send_response_only(status)
            for name, value in {"Content-Length": str(len(body)), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_HEAD(self):
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        server.url = f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            listener.shutdown()
