"""The Hugging Face hub and its storage on loopback, answering as huggingface_hub's source expects."""

import hashlib
import json
import os
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

COMMIT, TOKEN, PAGE = "c0ffee" + "0" * 34, "hf_secret", 3
LARGE = (".safetensors", ".parquet", ".tar")
Request = namedtuple("Request", "server method path token range")


def git_digest(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def tree_entry(name, content):
    entry = dict(type="file", path=name, size=len(content), oid=git_digest(content))
    if name.endswith(LARGE):
        entry["lfs"] = dict(oid=hashlib.sha256(content).hexdigest(), size=len(content), pointerSize=130)
    return entry


class Handler(BaseHTTPRequestHandler):
    """Small files redirect within the host, and large ones to another."""

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, token = self.server.hub, self.headers.get("Authorization")
        request = Request(self.server, self.command, unquote(self.path), token, self.headers.get("Range"))
        hub.requests.append(request)
        if answer := hub.intercept(request):
            return self.reply(answer[0], **answer[1])
        if self.server is hub.front and token != f"Bearer {TOKEN}":
            return self.reply(401, X_Error_Code="GatedRepo")
        path = urlsplit(self.path).path
        if path.startswith(("/small/", "/large/")):
            return self.send_content(hub, unquote(path[7:]))
        _, _, question, revision, *name = path.removeprefix("/api").split("/")[1:][
            path.startswith(("/api/", "/datasets/")) :
        ]
        if revision not in ("main", COMMIT):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if question == "revision":
            return self.reply(200, json.dumps(dict(id="some/thing", sha=COMMIT)).encode())
        if question == "tree":
            return self.send_page(hub, path)
        return self.redirect(hub, unquote("/".join(name)))

    do_HEAD = do_GET

    def send_page(self, hub, path):
        folders = sorted({name.rpartition("/")[0] for name in hub.files} - {""})
        entries = [dict(type="directory", path=name, size=0, oid="0" * 40) for name in folders]
        entries += [tree_entry(*file) for file in hub.files.items()]
        first = int(parse_qs(urlsplit(self.path).query).get("cursor", [0])[0])
        link = f'<{hub.address}{path}?recursive=true&cursor={first + PAGE}>; rel="next"'
        more = dict(Link=link) if first + PAGE < len(entries) else {}
        return self.reply(200, json.dumps(entries[first : first + PAGE]).encode(), **more)

    def redirect(self, hub, name):
        if name not in hub.files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        content = hub.files[name]
        digest, more = git_digest(content), dict(Location=f"/small/{quote(name)}")
        if name.endswith(LARGE):
            digest, storage = hashlib.sha256(content).hexdigest(), f"localhost:{hub.storage.server_port}"
            more = dict(X_Linked_Size=len(content), Location=f"http://{storage}/large/{quote(name)}")
        tag = f'"{hub.digest or digest}"'
        return self.reply(302, b"moved", X_Repo_Commit=COMMIT, X_Linked_ETag=tag, **more)

    def send_content(self, hub, name):
        content, faults = hub.files[name], hub.faults.get(name)
        fault = faults.pop(0) if faults and self.command == "GET" else None
        start = 0 if fault == "no ranges" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        if fault == "busy":
            return self.reply(503, b"try later")
        rest = content[start:]
        body = {"cut": rest[:1000], "wrong": rest[::-1]}.get(fault, rest)
        span = {"Content_Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if start else {}
        facts = dict(
            X_Repo_Commit=COMMIT, ETag=f'"{hub.digest or git_digest(content)}"', Content_Length=len(rest)
        )
        return self.reply(206 if start else 200, body, **facts, **span)


class Hub:
    """Serves `files` under any name. `faults` lists, for a file, what its next downloads meet.
    `intercept` may answer any request with a status and headers."""

    def __init__(self, files, home):
        self.files, self.home = files, home
        self.requests, self.faults, self.digest = [], {}, None
        self.intercept = lambda request: None
        self.front, self.storage = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
        self.address = f"http://127.0.0.1:{self.front.server_port}"
        for server in (self.front, self.storage):
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def environment(self):
        """For a program that is to use this hub, whatever the user has set."""
        cleared = {name: "" for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_OFF"))}
        return dict(cleared, HF_ENDPOINT=self.address, HF_HOME=str(self.home), HF_TOKEN=TOKEN, no_proxy="*")

    def ranges(self, name):
        return [asked.range for asked in self.requests if asked[1:3] == ("GET", f"/large/{name}")]

    def close(self):
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()
