"""Hub names, against a hub and its storage on loopback."""

import json
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.data import chat_data
from support.hub import COMMIT, TOKEN, Hub
from support.launchers import mpirun
from support.programs import TRAIN, preloading, run, tool, train

NAME = "some/model"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


class Client(Hub):
    def fetch(self, what="all_files", status=0, env=None, **flags):
        """The folder, or the message of a failure. `said` keeps the warnings."""
        flags.setdefault("model_name_or_path", NAME)
        program = tool("shared/repository" if what == "dataset" else "shared/model_files")
        env = {**self.environment(), **self.mount, **(env or {})}
        done = run(program, what, status=status, env=env, cwd=self.home, **flags)
        assert TOKEN not in done.stdout + done.stderr
        self.said = done.stderr
        return done.stderr if status else Path(done.stdout.strip())

    def answer_first(self, ending, *answers):
        left = list(answers)
        self.intercept = lambda request: left.pop(0) if left and request.path.endswith(ending) else None

    def waits(self):
        return [int(seconds) for seconds in re.findall(r"trying again in (\d+) s", self.said)]


@pytest.fixture(scope="module")
def mount(tmp_path_factory):
    return preloading("odd_mount", tmp_path_factory.mktemp("mount"))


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
def hub(model_files, mount, tmp_path):
    mock = Client(dict(model_files), tmp_path)
    mock.mount = mount
    yield mock
    mock.close()


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if not path.is_dir()
    }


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
    options = dict(cache_dir=cache, endpoint=hub.address, token=TOKEN)
    theirs = Path(hf_hub_download(NAME, SHARDS[1], **options))
    assert hub.fetch() == theirs.parent
    assert len(hub.ranges(SHARDS[1])) == 1
    ours = hf_hub_download(NAME, SHARDS[0], local_files_only=True, **options)
    assert Path(ours).read_bytes() == hub.files[SHARDS[0]]
    assert scan_cache_dir(cache).warnings == []


def test_a_broken_connection_resumes(hub):
    hub.faults[SHARDS[0]] = ["cut", "busy", "cut", "no ranges"]
    assert contents(hub.fetch()) == hub.files
    assert hub.ranges(SHARDS[0]) == [None, "bytes=1000-", "bytes=1000-", "bytes=2000-"]


def test_the_next_run_resumes(hub):
    hub.faults[SHARDS[0]] = ["cut"] + ["busy"] * 5
    assert f"{NAME}: {SHARDS[0]}: the server answers HTTP 503" in hub.fetch(status=1)
    assert contents(hub.fetch()) == hub.files
    assert hub.ranges(SHARDS[0])[-1] == "bytes=1000-"


def test_wrong_content_is_refused_and_not_kept(hub):
    hub.faults[SHARDS[0]] = ["wrong"]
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


def test_a_busy_hub_is_waited_for_as_huggingface_hub_waits(hub):
    hub.answer_first("config.json", *[(503, {})] * 5)
    assert contents(hub.fetch()) == hub.files
    assert hub.waits() == [1, 2, 4, 8, 8]

    shutil.rmtree(hub.home / "hub")
    used_up, not_used_up = '"resolvers";r=0;t=55', '"resolvers";r=7;t=55'
    hub.answer_first(
        f"/large/{SHARDS[0]}",
        (429, dict(RateLimit=used_up, Retry_After=3)),
        (429, dict(RateLimit=not_used_up, Retry_After=3)),
        (503, dict(Retry_After="Wed, 21 Oct 2015 07:28:00 GMT")),
    )
    assert contents(hub.fetch()) == hub.files
    assert hub.waits() == [56, 4, 4]


@pytest.mark.parametrize("odd", ["LOCKS=fail", "LOCKS=pretend", "LOCKS=fail LINKS=fail"])
def test_processes_share_a_cache_whose_locks_keep_nobody_out(hub, odd):
    env = dict(f"MOUNT_{setting}".split("=") for setting in odd.split())
    all_downloading = threading.Barrier(3, timeout=60)
    hub.intercept = lambda request: request.path == f"/large/{SHARDS[0]}" and all_downloading.wait() < 0
    with ThreadPoolExecutor(3) as pool:
        folders = list(pool.map(lambda _: hub.fetch(env=env), range(3)))
    assert all(contents(folder) == hub.files for folder in folders)
    assert not list(folders[0].parents[1].glob("blobs/*.*"))


def test_a_nodes_ranks_download_once_even_without_locks(hub, tmp_path):
    train("init", preset="qwen2-vl-tiny", output_dir=tmp_path / "model")
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    downloads = []

    def hold_up(request):
        if request.path == "/large/model.safetensors":
            downloads.append(request.path)
            time.sleep(1)

    hub.intercept = hold_up
    env = {**hub.environment(), **hub.mount, "MOUNT_LOCKS": "pretend"}
    flags = dict(data_path=chat_data(tmp_path), output_dir=tmp_path / "out", max_steps=1, device="cpu")
    run(*mpirun(), "env", *map("=".join, env.items()), TRAIN, model_name_or_path=NAME, **flags)
    assert len(downloads) == 1


@pytest.mark.parametrize("env", [{"MOUNT_LINKS": "fail"}, {"HF_HUB_DISABLE_SYMLINKS": "1"}])
def test_without_links_the_snapshot_holds_the_only_copy(hub, env):
    folder = hub.fetch(env=env)
    assert contents(folder) == hub.files
    assert not any(path.is_symlink() for path in folder.iterdir())
    assert not list(folder.parents[1].glob("blobs/*"))


def test_a_stray_404_is_asked_again_and_never_stored(hub):
    name = "preprocessor_config.json"
    hub.answer_first(f"/{name}", (404, {}))
    assert contents(hub.fetch()) == hub.files

    shutil.rmtree(hub.home / "hub")
    hub.answer_first(f"/{name}", (404, {}), (404, {}))  # as some mirrors say that a file is absent
    assert name not in contents(hub.fetch())
    markers = {path.name for path in hub.home.glob("hub/*/.no_exist/*/*")}
    assert "tokenizer.model" in markers and name not in markers
    assert contents(hub.fetch()) == hub.files


def test_a_cache_that_huggingface_hub_filled_serves_a_node_without_network(hub):
    from huggingface_hub import snapshot_download

    theirs = Path(snapshot_download(NAME, cache_dir=hub.home / "hub", endpoint=hub.address, token=TOKEN))
    hub.close()
    assert hub.fetch() == theirs and hub.said == ""
    shutil.rmtree(theirs.parents[1] / "trees")  # which its older releases do not write
    assert hub.fetch() == theirs
    assert "as if there were no" in hub.said and "tokenizer.model" in hub.said and hub.waits() == []


def test_an_interrupted_download_does_not_pass_for_complete_without_network(hub):
    hub.faults["preprocessor_config.json"] = ["busy"] * 6
    assert "HTTP 503" in hub.fetch("small_files", status=1)
    hub.close()
    assert "cannot download" in hub.fetch("small_files", status=1)


def test_huggingface_hubs_other_variables(hub):
    home = dict(HOME=str(hub.home), HF_TOKEN="", SCRATCH="scratch")
    (hub.home / "kept").write_text(TOKEN)
    for env, cache in [
        (dict(HUGGING_FACE_HUB_TOKEN=TOKEN, HUGGINGFACE_HUB_CACHE="~/old"), "old"),
        (dict(HF_TOKEN_PATH="~/kept", HF_HOME="~/${SCRATCH}/a b"), "scratch/a b/hub"),
        (dict(HF_TOKEN=TOKEN, HF_HUB_CACHE="$HOME/$UNSET", HUGGINGFACE_HUB_CACHE="/old"), "$UNSET"),
        (dict(HF_TOKEN=TOKEN, HF_HUB_OFFLINE="0", TRANSFORMERS_OFFLINE="1"), "hub"),
    ]:
        assert hub.fetch("small_files", env={**home, **env}).parents[2] == hub.home / cache
    assert "set HF_TOKEN" in hub.fetch(status=1, env={"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
    assert "TRANSFORMERS_OFFLINE is set" in hub.fetch(status=1, env={"TRANSFORMERS_OFFLINE": "1"})


def test_a_gated_model_a_missing_one_and_a_bad_token_are_told_apart(hub):
    hub.answer_first("config.json", (403, dict(X_Error_Code="GatedRepo")))
    assert "accept its licence" in hub.fetch(status=1) and "set HF_TOKEN" not in hub.said
    hub.answer_first("config.json", (404, dict(X_Error_Code="RepoNotFound")))
    assert "check the name" in hub.fetch(status=1) and "gated" not in hub.said
    hub.answer_first(
        "config.json", (401, dict(X_Error_Message="Invalid credentials in Authorization header"))
    )
    assert "Invalid credentials" in hub.fetch(status=1) and hub.waits() == []


def test_a_data_set_is_listed_page_by_page_into_the_shared_cache(hub):
    from huggingface_hub import snapshot_download

    hub.files = {f"data/train #{i} é.parquet": bytes([i]) * 99 for i in range(7)}
    hub.files |= {".gitattributes": b"", "a/b/c.json": b"{}"}
    hub.answer_first("cursor=3", (429, dict(Retry_After=0)))
    folder = hub.fetch("dataset")
    assert contents(folder) == hub.files
    hub.requests.clear()
    assert hub.fetch("dataset", env={"HF_DATASETS_OFFLINE": "1"}) == folder
    options = dict(repo_type="dataset", revision=COMMIT, endpoint=hub.address, token=TOKEN)
    assert snapshot_download(NAME, cache_dir=hub.home / "hub", **options) == str(folder)
    assert all("/revision/" in request.path for request in hub.requests)

    hub.files = {"../outside": b""}
    assert "malformed" in hub.fetch("dataset", status=1, model_name_or_path="other/data")
