"""What recipes make of odd flags and data: the quirks that they correct, and the messages."""

import json

import pytest
import yaml
from support import recipes
from support.data import picture, write_records
from support.inspecting import dumped, index_of, refusal, shown, tiny_model
from support.programs import ROOT, TRAIN, prep, run, train
from support.recipes import gpt, human, request, result, stream, write, write_batch, write_with_seeks
from support.s3 import SECRET

pytest_plugins = ["support.s3"]

OLMOCR = ["--recipe", "olmocr", "-c", ROOT / "scripts/recipes/olmocr.yaml"]
BATCH = {"recipe": "olmocr", "results_path": "results/*"}


def flags_of(*words, **flags):
    """The options that a launch line comes to."""
    lines = run(TRAIN, *words, "--print_config", **flags).stdout.splitlines()
    return dict(line.removeprefix("#   --").split("=", 1) for line in lines if line.startswith("#   --"))


def test_flags_override_variables_and_variables_override_defaults():
    env = {"FPS_MAX_FRAMES": "16", "VIDEO_MAX_PIXELS": "1e6"}
    flags = flags_of(recipe="streaming-vlm", env=env, max_frames=8, data_path="a", eval_strategy="steps")
    assert [flags[name] for name in ("max_frames", "video_total_pixels", "video_min_pixels")] == [
        "8",
        "1000000",
        "78400",
    ]
    assert flags["eval_path"] == '["a"]' and flags["loss_reduction"] == "samples"
    assert flags_of(recipe="streaming-vlm", use_liger_kernel=True)["loss_reduction"] == "rank"
    assert "$FPS_MAX_FRAMES" in train(recipe="streaming-vlm", env={"FPS_MAX_FRAMES": "many"}, status=2).stderr


def test_a_dry_run_prints_the_merged_configuration_without_secrets():
    words = [
        "--hparams.eval_every_steps=7",
        "--no-hparams.gradient_checkpointing",
        "--aws.access_key_id",
        SECRET,
    ]
    printed = run(TRAIN, *OLMOCR, *words, "-d").stdout
    merged = yaml.safe_load(printed)
    assert merged["save"]["save_every_steps"] == 7 and merged["hparams"]["gradient_checkpointing"] is False
    assert merged["train_data"]["sources"][0]["backend"] == ["openai"]
    assert merged["aws"] == {"access_key_id": None} and SECRET not in printed
    assert flags_of(*OLMOCR, *words)["gradient_checkpointing"] == "false"


def test_another_configuration_is_another_run():
    variants = [[], ["--save.limit", 2], ["--hparams.max_steps", 9]]
    plain, limited, shorter = (flags_of(*OLMOCR, *words)["output_dir"] for words in variants)
    assert plain == limited != shorter and plain.startswith("results/Qwen_Qwen2-VL-2B-Instruct-")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hparams: {batchsize: 1}", "hparams.batchsize: unknown option"),
        ("lora: {task_type: seq_cls}", "only CAUSAL_LM"),
        ("train_data: {sources: [{query_glob_path: a}]}", "source 1: no response_glob_path"),
        ("train_data: {sources: [{glob: a}]}", "unknown key glob"),
        ("save: {path: '${save.path}/x'}", "references never end"),
        ("save: {path: '${nothing}'}", "${nothing} names no key"),
        ("{aws: {secret_access_key: x}, save: {path: '${aws.secret_access_key}'}}", "would copy a secret"),
    ],
)
def test_a_wrong_configuration_is_named(tmp_path, text, cause):
    assert cause in train("-c", write(tmp_path / "run.yaml", text), recipe="olmocr", status=2).stderr


def test_only_a_switch_can_be_turned_off():
    assert flags_of(*OLMOCR, "--no-hparams.gradient_checkpointing")["gradient_checkpointing"] == "false"
    for recipe, flag in [("olmocr", "--no-hparams.max_steps"), ("ms-swift", "--no_model")]:
        assert f"{flag}: only a switch" in train(flag, recipe=recipe, status=2).stderr


def test_the_printed_flags_include_those_of_generation():
    flags = flags_of("--recipe", "ms-swift", "rlhf", rlhf_type="grpo", max_completion_length=77)
    assert (float(flags["temperature"]), flags["max_new_tokens"]) == (0.9, "77")
    assert not {"recipe", "print_config"} & set(flags)


def test_wrong_flags_are_named(tmp_path):
    assert "not one of aguvis|" in train(recipe="llava", status=2).stderr
    assert "unknown option" in train(recipe="aguvis", freeze_visual=True, status=2).stderr
    assert "--min-lr 0.1 is above" in train(recipe="mplug-owl", min_lr=0.1, status=2).stderr
    assert "no effect: zero_init" in train("--zero-init", "--print_config", recipe="mplug-owl").stderr
    assert "--text_sink needs --template streaming-vlm" in refusal(tmp_path / "a", 2, text_sink=4)

    recipes.qwen_vl_cls(tmp_path)
    job = {"recipe": "qwen-vl-cls", "model_id": tiny_model(), "output_dir": "out", "cwd": tmp_path}
    job |= {"data_path": "data/eval.json", "image_folder": "data/images"}
    assert (
        "contradicts --freeze_llm False" in train(**job, lora_enable=True, freeze_llm=False, status=2).stderr
    )
    assert "'qkvv' matches no" in train(**job, lora_enable=True, lora_target_modules="qkvv", status=2).stderr
    assert "--end_token: <|none|>" in train(**job, end_token="<|none|>", status=2).stderr
    write_records(tmp_path / "data/eval.json", [{"prompt": "?", "label": label} for label in "ABC"])
    assert (
        'the class "C" is unknown; the classes are A, B; --labels names others'
        in train(**job, status=1).stderr
    )
    assert not (tmp_path / "out").exists()


def test_aguvis_strategies(tmp_path):
    write_records(tmp_path / "a.json", [{"conversations": [human("Hi"), gpt(str(n))]} for n in range(10)])

    def mix(*strategies):
        entries = [{"json_path": "a.json", "sampling_strategy": strategy} for strategy in strategies]
        return write(tmp_path / "mix.yaml", json.dumps({"datasets": entries}))

    flags = {"recipe": "aguvis", "cwd": tmp_path}
    assert index_of(mix("first:2", "end:0", "end:21%", "first:99"), **flags)["train"] == [
        0,
        1,
        27,
        28,
        29,
        *range(30, 40),
    ]
    drawn = [
        index_of(mix("random:33%"), **flags, split_seed=seed, index_dir=f"i{n}")["train"]
        for n, seed in enumerate([1, 1, 2])
    ]
    assert drawn[0] == drawn[1] != drawn[2] and len(drawn[0]) == 4
    assert "dataset 2: the sampling_strategy 'last:3'" in refusal(mix("all", "last:3"), **flags)


def test_aguvis_groups_by_words_and_listed_images(tmp_path):
    recipes.aguvis(tmp_path)
    index = index_of(
        "data/first.json", recipe="aguvis", image_folder="data/aguvis/images/shots", cwd=tmp_path
    )
    assert [size["length"] for size in index["sizes"]] == [1209, 1211, 3609]


def test_open_prompts_end_where_the_model_goes_on(tmp_path):
    flags = {"answers_optional": True, "cwd": tmp_path}
    path = write_records(tmp_path / "a.json", [{"conversations": [human("Hi")], "text": "Hm.\nHuman: Hi"}])
    assert shown(path, recipe="aguvis", **flags).endswith("Hi<|im_end|>\n<|im_start|>assistant<|recipient|>")
    owl = {"recipe": "mplug-owl", "model_name_or_path": tiny_model("mplug-owl")}
    assert shown(path, **owl, **flags).endswith("Hi\n AI: ")


def test_aguvis_labels_and_missing_marks(tmp_path):
    picture(tmp_path / "a.png")
    records = [
        {"conversations": [human("a\nb"), gpt("c")]},
        {"image": "a.png", "conversations": [human("a"), gpt("c")]},
    ]
    path, flags = write_records(tmp_path / "a.json", records), {"recipe": "aguvis", "cwd": tmp_path}
    assert "a⟦\n⟧b" in shown(path, **flags)
    answer = "a\nb<|im_end|>\n⟦<|im_start|>assistant<|recipient|>os\nc<|diff_marker|>\n⟧"
    assert shown(path, **flags, template="aguvis-answers-only").endswith(answer)
    assert "0 <image> marks but 1 image" in refusal(path, **flags, on_bad_record="error")


def test_streams(tmp_path):
    early = [[0, 0.5, "Early?", "Yes."], [0, 1.2, "Next?", "Too."]]
    records = [stream(1, 3, [], "\n" + "a " * 30, str(recipes.CLIP), qa_stream=early)]
    path = write_with_seeks(tmp_path / "a_with_seeks.jsonl", records)
    text = shown(path, recipe="streaming-vlm", text_sink=1, text_sliding_window=1)
    assert (
        "previous text\n<|im_end|>\n<|im_start|>user\nTime=1.0-2.0sEarly?" in text
        and "2.0-3.0s Next?" in text
    )

    flags = {"recipe": "streaming-vlm", "on_bad_record": "error"}
    write(tmp_path / "a_seeks.jsonl", "[0, 5]")
    assert "the offset 5 is listed twice, or no line" in refusal(path, **flags)
    write_with_seeks(path, [stream(1, 3, [[1, "2", "a"]], video=str(recipes.CLIP))])
    assert 'item 1 of "text_stream" is not [start, end, word]' in refusal(path, **flags)


def test_streams_train_on_single_frames(tmp_path):
    path = write_with_seeks(tmp_path / "a_with_seeks.jsonl", [stream(1, 3, [], video=str(recipes.CLIP))])
    flags = {"recipe": "streaming-vlm", "fps": 1, "video_min_pixels": 3136}
    assert dumped(path, **flags)[0]["video_grid_thw"][:, 0].tolist() == [1, 1, 1, 1]
    train(**flags, model_name_or_path=tiny_model(), data_path=path, output_dir=tmp_path / "out", max_steps=1)


def test_a_trained_head_keeps_its_classes(tmp_path):
    model = tmp_path / "out"
    data = write_records(tmp_path / "a.json", [{"prompt": "?", "label": name} for name in ("dog", "cat")])
    job = {"recipe": "qwen-vl-cls", "data_path": data}
    train(**job, model_id=tiny_model(), labels="dog,cat", max_steps=1, output_dir=model)
    job = {**job, "model_id": model, "data_path": write_records(tmp_path / "b.json", [{"prompt": "?"}])}
    number = ["dog", "cat"].index(json.loads(train("predict", **job).stdout)["prediction"])
    assert "learned it as class 1" in train("predict", **job, labels="cat,dog", status=2).stderr

    # As the project's own script saves a head
    config = json.loads((model / "config.json").read_text())
    write(model / "config.json", json.dumps({**config, "id2label": {"0": "LABEL_0", "1": "LABEL_1"}}))
    assert json.loads(train("predict", **job).stdout)["prediction"] == "AB"[number]


def test_results_without_requests(tmp_path):
    write_batch(tmp_path, [request("a", (64, 8))], [result("a", "A"), result("b", "B")])
    flags = {**BATCH, "cwd": tmp_path}
    log = prep("check", model_name_or_path=tiny_model(), data_path="requests/*", **flags).stderr
    assert 'results/0.json:2: no request has the custom_id "b"; 1 of 2 results have no request' in log
    write_batch(tmp_path, [request("a", (64, 8))], [result("b", "B")])
    assert "1 of 1 results have no request; are they the results of" in refusal("requests/*", **flags)


def test_odd_pages_and_results(tmp_path):
    requests = [request(name, (64, 8)) for name in "abcd"]
    requests[1] = dict(reversed(requests[1].items()))
    write_batch(
        tmp_path, requests, [{"custom_id": "a", "response": None}, *(result(name, name) for name in "bcd")]
    )
    flags = {**BATCH, "cwd": tmp_path}
    samples = dumped("requests/*", **flags, source_sizes=2)
    assert sorted(samples) == [1, 2] and samples[1]["image_grid_thw"].tolist() == [[1, 10, 74]]
    assert "hallucinate.\nRAW_TEXT_START\na b\nRAW_TEXT_END<|im_end|>" in shown(
        "requests/*", 1, **flags, short_page_prompt=True
    )


def test_mplug_owl_finds_its_weights_without_a_flag(tmp_path):
    where = {"recipe": "mplug-owl", "cwd": tmp_path}
    (tmp_path / "pretrained.pth").touch()
    assert "vltune-convert-pickle pretrained.pth pretrained" in train(**where, status=2).stderr
    assert flags_of(**where, model_name_or_path="other")["model_name_or_path"] == "other"
    (tmp_path / "pretrained").mkdir()
    assert flags_of(**where)["model_name_or_path"] == "pretrained"
    assert flags_of(**where, pretrained_ckpt="other")["model_name_or_path"] == "other"


def test_mplug_owl_headings_and_images(tmp_path):
    picture(tmp_path / "a.png")
    records = [{"image": ["a.png"] * 2, "text": "<image><image>\nHuman: OpenAI: who?\nAI: Us."}]
    path = write_records(tmp_path / "a.jsonl", records)
    flags = {"recipe": "mplug-owl", "model_name_or_path": tiny_model("mplug-owl"), "cwd": tmp_path}
    assert len(dumped(path, **flags)[0]["pixel_values"]) == 2
    assert shown(path, **flags).count("⟦") == 1
    assert "224x224 is asked for" in refusal(
        path, 2, **flags, image_resized_width=224, image_resized_height=224
    )


def test_augmentation_follows_the_seed_and_is_never_cached(tmp_path):
    recipes.mplug_owl(tmp_path)
    flags = {"recipe": "mplug-owl", "model_name_or_path": tiny_model("mplug-owl"), "cwd": tmp_path}
    flags["mm-config"] = "configs/instruction_tuning/v0.yaml"
    draws = [dumped(None, **flags, seed=seed) for seed in (1, 1, 2)]
    trained, evaluated = ([draw[record]["pixel_values"].tobytes() for draw in draws] for record in (0, 5))
    assert trained[0] == trained[1] != trained[2] and len(set(evaluated)) == 1
    assert "would freeze one draw" in prep("cache", lmdb="cache", status=2, **flags).stderr


def test_a_host_may_override_the_recipe_but_not_serve_another(tmp_path):
    recipes.qwen_vl_finetune(tmp_path, video=False)
    data = {"data_path": "data/train.json", "image_folder": "data/images", "max_pixels": 6272}
    common = {"model_name_or_path": tiny_model(), "lmdb": "cache", "cwd": tmp_path}
    prep("cache", recipe="qwen-vl-finetune", **data, **common)
    train(recipe="qwen-vl-finetune", **common, output_dir="out", max_steps=1)
    assert (
        "data_format is qwen-vl-finetune"
        in train(recipe="aguvis", **common, output_dir="other", status=1).stderr
    )


@pytest.mark.reference
def test_olmocr_reads_from_and_saves_to_s3(s3, tmp_path):
    recipes.olmocr(tmp_path / "local")
    (tmp_path / "local/train/requests/deep").mkdir()
    (tmp_path / "local/train/requests/0.jsonl").rename(tmp_path / "local/train/requests/deep/0.jsonl")
    bucket = f":s3,env_auth,no_check_bucket,provider=Other,endpoint='{s3['AWS_ENDPOINT_URL_S3']}':runs"
    run("rclone", "copy", tmp_path / "local", f"{bucket}/pages", env=s3)

    source = {
        "query_glob_path": "s3://runs/pages/train/req*.jsonl",
        "response_glob_path": "s3://runs/pages/train/*.json",
    }
    settings = {"model": {"name_or_path": str(tiny_model())}, "train_data": {"sources": [source]}}
    settings |= {
        "aws": {"access_key_id": "key", "secret_access_key": SECRET},
        "save": {"path": "s3://runs/olmocr/"},
    }
    settings |= {"hparams": {"max_steps": 1, "batch_size": 2}, "run_name": "run"}
    env = s3 | {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    path = write(tmp_path / "run.yaml", json.dumps(settings))
    assert SECRET not in train("-c", path, recipe="olmocr", env=env, cwd=tmp_path).stderr

    names = run("rclone", "lsf", "-R", f"{bucket}/olmocr/run", env=s3).stdout.split()
    assert {"config.yaml", "best/model.safetensors", "checkpoint-1/trainer_state.json"} <= set(names)
    assert SECRET not in run("rclone", "cat", f"{bucket}/olmocr/run/config.yaml", env=s3).stdout
    assert "no file matches" in refusal("s3://runs/pages/none*", env=s3)
