"""--feature_cache: the same weights as without it, from files that may be stale, damaged or too many."""

import functools
import json
import re
import shutil

import pytest
from support.data import chat, picture, write_records
from support.programs import train
from support.runs import Job, assert_identical, edit_weights

SIZES = [(224, 168), (196, 196), (280, 140), (168, 252)]  # of over 32 tokens each


@pytest.fixture(scope="module", autouse=True)
def rows_round_alike():
    """Any processor with AVX runs these kernels of OpenBLAS, in which a row's place changes no bit."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENBLAS_CORETYPE", "Sandybridge")
        yield


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Two epochs of five records that show four pictures six times."""
    root = tmp_path_factory.mktemp("features")
    for seed, size in enumerate(SIZES):
        picture(root / f"{seed}.png", size, seed=seed)
    shown = [[0], [1, 2], [], [3], [2, 0]]
    records = [chat("<image>" * len(s) + "What?", f"No. {s}", images=[f"{n}.png" for n in s]) for s in shown]
    data = write_records(root / "train.jsonl", records)

    @functools.cache
    def model(family):
        train("init", preset=f"{family}-tiny", output_dir=root / family, device=None)
        return root / family

    common = dict(data_path=data, lora_enable=True, num_train_epochs=2, per_device_train_batch_size=2)
    return lambda folder, family="qwen2.5-vl", **flags: Job(
        folder, **common | {"model_name_or_path": model(family)} | flags
    )


@pytest.fixture(scope="module")
def plain(job, tmp_path_factory):
    return job(tmp_path_factory.mktemp("plain")).run()


@pytest.fixture(scope="module")
def filled(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled")
    return job(folder / "out", feature_cache=folder / "cache").run()


@pytest.fixture
def cache(filled, tmp_path):
    return shutil.copytree(filled.flags["feature_cache"], tmp_path / "cache")


def reused(job):
    return int(re.search(r"The feature cache had (\d+) of", job.log)[1])


def files(cache):
    return sorted(cache.glob("*/*.features"))


def test_records_epochs_and_runs_share_features(job, plain, filled, cache, tmp_path):
    assert "will run 2 times on each picture; with --feature_cache" in plain.log
    assert len(files(cache)) == 4 and reused(filled) >= 6
    assert_identical(filled.weights(), plain.weights())
    again = job(tmp_path / "again", feature_cache=cache, eval_path=plain.flags["data_path"]).run()
    assert "had 24 of 24" in again.log and "will run" not in again.log
    assert_identical(again.weights(), plain.weights())


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3-vl", {}),
        (
            "qwen2-vl",
            dict(max_pixels=6000, min_pixels=3136, num_train_epochs=4),
        ),  # so few rows round differently
        ("smolvlm", dict(per_device_train_batch_size=5, shuffle=False)),
    ],
)
def test_other_towers_give_the_same_weights(family, flags, job, tmp_path):
    cached = job(tmp_path / "cached", family, feature_cache=tmp_path / "cache", **flags).run()
    assert reused(cached) > 0
    assert_identical(cached.weights(), job(tmp_path / "plain", family, **flags).run().weights())


@pytest.mark.parametrize("kernels", ["Haswell", "Prescott", "the processor's own"])
def test_any_kernels_give_the_same_weights(kernels, job, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE")
    if kernels.isalpha():
        monkeypatch.setenv("OPENBLAS_CORETYPE", kernels)
    cached, again = (job(tmp_path / name, feature_cache=tmp_path / "cache").run() for name in "ab")
    assert "had 12 of 12" in again.log
    assert "by its place" in cached.log or not kernels.isalpha()
    plain = job(tmp_path / "plain").run()
    assert_identical(cached.weights(), plain.weights())
    assert_identical(again.weights(), plain.weights())


def test_ranks_that_shard_the_tower_may_find_different_pictures(job, cache, tmp_path):
    files(cache)[0].unlink()
    flags = dict(zero_stage=3, per_device_train_batch_size=1, num_train_epochs=1)
    cached = job(tmp_path / "cached", feature_cache=cache, **flags).run_ranks(2)
    assert_identical(cached.weights(), job(tmp_path / "plain", **flags).run_ranks(2).weights())
    assert len(files(cache)) == 4


def test_damaged_files_are_made_again(job, plain, cache, tmp_path):
    whole = [path.read_bytes() for path in files(cache)]
    flipped = whole[0][:-1] + bytes([whole[0][-1] ^ 1])
    for path, content in zip(files(cache), [flipped, whole[1][:100], whole[3]], strict=False):
        path.write_bytes(content)
    repaired = job(tmp_path / "out", feature_cache=cache).run()
    assert repaired.log.count("is damaged") == 1
    assert_identical(repaired.weights(), plain.weights())
    assert [path.read_bytes() for path in files(cache)] == whole


def test_another_tower_takes_the_room_of_unused_files_up_to_the_limit(job, plain, cache, tmp_path):
    def change_one_weight(tensors):
        tensors[next(name for name in tensors if name.endswith("merger.mlp.2.bias"))][-1] += 1

    other = shutil.copytree(plain.flags["model_name_or_path"], tmp_path / "model")
    edit_weights(other, change_one_weight)
    old, foreign = files(cache), files(cache)[0].with_name("notes.features")
    limit = 0.6 * sum(path.stat().st_size for path in old)
    foreign.write_text("")
    flags = dict(model_name_or_path=other, feature_cache=cache, feature_cache_gib=limit / 2**30)
    limited = job(tmp_path / "out", **flags).run()
    assert limited.log.count("takes no more") == 1 and reused(limited) > 0
    assert foreign.exists() and not set(old) & set(files(cache))
    assert limit / 2 < sum(path.stat().st_size for path in files(cache)) <= limit


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (dict(vision_lora=True), "--freeze_vision_tower --freeze_merger"),
        (dict(freeze_merger=False), "--freeze_vision_tower --freeze_merger"),
        (dict(random_flip=True), "new pictures in every epoch"),
        (dict(fp8=True), "depend on its pack"),
        (dict(family="mplug-owl"), "dropout in the abstractor"),
    ],
)
@pytest.mark.parametrize("dry_run", [False, True])
def test_refusals(flags, cause, dry_run, job, tmp_path):
    refused = job(tmp_path / "out", feature_cache=tmp_path / "cache", dry_run=dry_run, **flags)
    assert cause in refused.run(status=2).log


def test_an_abstractor_without_dropout_gives_the_same_weights(job, tmp_path):
    train("init", preset="mplug-owl-tiny", output_dir=tmp_path / "model", device=None)
    config = json.loads((tmp_path / "model/config.json").read_text())
    config["visual_abstractor_config"]["attention_probs_dropout_prob"] = 0
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    flags = dict(model_name_or_path=tmp_path / "model", shuffle=False)
    cached = job(tmp_path / "cached", feature_cache=tmp_path / "cache", **flags).run()
    assert reused(cached) > 0
    assert_identical(cached.weights(), job(tmp_path / "plain", **flags).run().weights())


@pytest.mark.parametrize("flag", ["feature_cache_gib", "loraplus_lr_embedding"])
def test_a_flag_without_the_one_that_it_serves_gets_a_note(flag, job, tmp_path):
    assert f"--{flag} has no effect without" in job(tmp_path / "out", dry_run=True, **{flag: 1}).run().log
