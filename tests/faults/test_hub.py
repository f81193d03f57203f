"""Hub names, against a hub and its storage on loopback."""

import hashlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support.programs import run, tool, train

NAME, COMMIT, TOKEN = "some/model", "c0ffee" + "0" * 34, "hf_secret"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


class Handler(BaseHTTPRequestHandler):
    """Answers as the hub does: small files redirect within the host, and weights to another."""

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
        hub, name = self.server.hub, self.path.rsplit("/", 1)[1]
        token = self.headers.get("Authorization")
        hub.requests.append((self.server, self.command, self.path, token, self.headers.get("Range")))
        if self.server is hub.front and token != f"Bearer {TOKEN}":
            return self.reply(401, X_Error_Code="GatedRepo")
        if "/resolve/" not in self.path:
            return self.send_content(hub, name)
        if self.path.split("/")[-2] not in ("main", COMMIT):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if name not in hub.files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        content = hub.files[name]
        if name.endswith(".safetensors"):
            digest = hashlib.sha256(content).hexdigest()
            more = dict(
                X_Linked_Size=len(content),
                Location=f"http://localhost:{hub.storage.server_port}/large/{name}",
            )
        else:
            digest = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
            more = dict(Location=f"/small/{name}")
        return self.reply(
            302, b"moved", X_Repo_Commit=COMMIT, X_Linked_ETag=f'"{hub.digest or digest}"', **more
        )

    do_HEAD = do_GET

    def send_content(self, hub, name):
        content = hub.files[name]
        fault = hub.faults.pop(0) if hub.faults and name == SHARDS[0] else None
        start = 0 if fault == "no ranges" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        if fault == "busy":
            return self.reply(503, b"try later")
        body = {"cut": content[start : start + 1000], "wrong": content[start:][::-1]}.get(
            fault, content[start:]
        )
        span = {"Content_Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if start else {}
        return self.reply(206 if start else 200, body, Content_Length=len(content) - start, **span)


def address(server):
    return f"http://127.0.0.1:{server.server_port}"


class Hub:
    def __init__(self, files, home):
        self.files, self.home = files, home
        self.requests, self.faults, self.digest = [], [], None
        self.front, self.storage = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
        for server in (self.front, self.storage):
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def fetch(self, what="all_files", status=0, env=None, **flags):
        settings = dict(HF_ENDPOINT=address(self.front), HF_HOME=str(self.home), HF_TOKEN=TOKEN, no_proxy="*")
        settings.update(HF_HUB_CACHE="", HF_HUB_OFFLINE="", TRANSFORMERS_OFFLINE="")
        flags.setdefault("model_name_or_path", NAME)
        done = run(tool("shared/model_files"), what, status=status, env={**settings, **(env or {})}, **flags)
        assert TOKEN not in done.stdout + done.stderr
        return done.stderr if status else Path(done.stdout.strip())

    def ranges(self, name):
        return [asked[4] for asked in self.requests if asked[1:3] == ("GET", f"/large/{name}")]


@pytest.fixture(scope="module")
def model_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    train("init", preset="qwen2-vl-tiny", output_dir=folder)
    files = {path.name: path.read_bytes() for path in folder.glob("*.json")}
    files["model.safetensors.index.json"] = json.dumps(
        {"weight_map": dict(zip("ab", SHARDS, strict=True))}
    ).encode()
    return {**files, SHARDS[0]: bytes(range(256)) * 400, SHARDS[1]: b"second" * 900}


@pytest.fixture
def hub(model_files, tmp_path):
    mock = Hub(dict(model_files), tmp_path)
    yield mock
    for server in (mock.front, mock.storage):
        server.shutdown()
        server.server_close()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_model_is_downloaded_once_and_the_token_stays_with_the_hub(hub):
    assert not list(hub.fetch("small_files").glob("model*"))
    folder = hub.fetch()
    assert contents(folder) == hub.files
    assert {asked[3] for asked in hub.requests if asked[0] is hub.storage} == {None}
    hub.requests.clear()
    assert hub.fetch() == hub.fetch(env={"HF_HUB_OFFLINE": "1"}) == hub.fetch(model_revision=COMMIT) == folder
    assert hub.requests == []


def test_the_cache_is_shared_with_huggingface_hub(hub):
    from huggingface_hub import hf_hub_download, scan_cache_dir

    cache = hub.home / "hub"
    options = dict(cache_dir=cache, endpoint=address(hub.front), token=TOKEN)
    theirs = Path(hf_hub_download(NAME, SHARDS[1], **options))
    assert hub.fetch() == theirs.parent
    assert len(hub.ranges(SHARDS[1])) == 1
    ours = hf_hub_download(NAME, SHARDS[0], local_files_only=True, **options)
    assert Path(ours).read_bytes() == hub.files[SHARDS[0]]
    assert scan_cache_dir(cache).warnings == []


def test_a_broken_connection_resumes(hub):
    hub.faults = ["cut", "busy", "cut", "no ranges"]
    assert contents(hub.fetch()) == hub.files
    assert hub.ranges(SHARDS[0]) == [None, "bytes=1000-", "bytes=1000-", "bytes=2000-"]


def test_the_next_run_resumes(hub):
    hub.faults = ["cut", "busy", "busy", "busy"]
    assert f"{NAME}: {SHARDS[0]}: the server answers HTTP 503" in hub.fetch(status=1)
    assert contents(hub.fetch()) == hub.files
    assert hub.ranges(SHARDS[0])[-1] == "bytes=1000-"


def test_wrong_content_is_refused_and_not_kept(hub):
    hub.faults = ["wrong"]
    assert f"{SHARDS[0]}: the download does not have the digest" in hub.fetch(status=1)
    assert contents(hub.fetch()) == hub.files


def test_processes_download_together(hub):
    with ThreadPoolExecutor(3) as pool:
        folders = list(pool.map(lambda _: hub.fetch(), range(3)))
    assert all(contents(folder) == hub.files for folder in folders)
    assert len(hub.ranges(SHARDS[0])) == 1


def test_the_stored_token_and_another_cache(hub):
    (hub.home / "token").write_text(TOKEN + "\n")
    assert hub.fetch(env={"HF_TOKEN": ""}, cache_dir=hub.home / "other").is_relative_to(hub.home / "other")


def test_refusals_say_what_to_do(hub):
    assert "set HF_TOKEN" in hub.fetch(status=1, env={"HF_TOKEN": ""})
    assert "no such revision" in hub.fetch(status=1, model_revision="old")
    assert "HF_HUB_OFFLINE is set" in hub.fetch(status=1, env={"HF_HUB_OFFLINE": "1"})
    assert "no such model folder" in hub.fetch(status=1, model_name_or_path="../gone/model")
    hub.fetch("small_files")
    assert "the cache has no safetensors weights" in hub.fetch(status=1, env={"HF_HUB_OFFLINE": "1"})
    del hub.files["model.safetensors.index.json"]
    assert "vltune-convert-pickle" in hub.fetch(status=1)


def test_an_unknown_model_type_is_refused_before_its_weights_come(hub):
    hub.files["config.json"] = b'{"model_type": "llava"}'
    assert "model_type is llava" in hub.fetch(status=1)
    assert not [asked for asked in hub.requests if "safetensors" in asked[2]]


def test_names_from_the_hub_stay_inside_the_cache(hub):
    hub.files["model.safetensors.index.json"] = b'{"weight_map": {"a": "../outside"}}'
    assert "not a file beside the index" in hub.fetch(status=1)
    shutil.rmtree(hub.home / "hub")
    hub.digest = "../outside"
    assert "no commit, digest and size" in hub.fetch(status=1)
