"""LoRA against peft: gradients, which modules get an adapter, dropout, and files in both directions."""

import shutil

import pytest
from support import reference
from support.checkpoints import checkpoint
from support.data import chat_data
from support.programs import train
from support.reference import PROJECTIONS, assert_close, assert_same_step, our_step

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return chat_data(tmp_path_factory.mktemp("data"), count=5)


ADAPTERS = {
    "decoder and windowed tower": (
        "qwen2.5-vl",
        {},
        dict(target_modules=[*PROJECTIONS, "qkv", "proj", "mlp.0", "mlp.2"]),
    ),
    "two of three, with their biases": (
        "qwen2-vl",
        {},
        dict(target_modules=["q_proj", "v_proj"], bias="lora_only"),
    ),
    "tied tables, and all biases": (
        "qwen2-vl",
        dict(tied=True, published=True),
        dict(target_modules=["embed_tokens", "lm_head", "up_proj"], bias="all"),
    ),
    "position table, and a trained norm": (
        "qwen3-vl",
        {},
        dict(target_modules=["pos_embed", "linear_fc2"], modules_to_save=["q_norm"]),
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", ADAPTERS)
def test_gradients_of_an_adapter_from_peft(case, data, tmp_path):
    family, options, config = ADAPTERS[case]
    folder, adapter = checkpoint(family, **options), tmp_path / "adapter"
    model = reference.with_adapter(reference.load(folder), adapter, **config)
    samples = reference.dump(folder, data, tmp_path / "dump")
    ours = our_step(folder, data, tmp_path / "out", adapter=adapter)
    assert_same_step(ours, model, samples)

    # Whether an adapter is folded into its base matmul depends on the pack's size.
    longest = max(len(sample["input_ids"]) for sample in samples)
    for degree in (1, 4):
        flags = dict(adapter=adapter, recomputation=degree, pack_tokens=longest)
        assert_close(our_step(folder, data, tmp_path / str(degree), **flags)[1], ours[1], tolerance=2e-5)


def test_a_layer_that_is_both_unfrozen_and_adapted(data, tmp_path):
    folder, adapter = checkpoint(), tmp_path / "adapter"
    model = reference.with_adapter(reference.load(folder), adapter, target_modules=PROJECTIONS)
    reference.train_only(model, lambda name: "lora_" in name or "layers.1." in name or "merger" in name)
    ours = our_step(folder, data, tmp_path / "out", adapter=adapter, unfreeze_topk_llm=1, freeze_merger=False)
    assert_same_step(ours, model, reference.dump(folder, data, tmp_path / "dump"))


def modules(prefix, count, names):
    return {f"model.{prefix}.{i}.{name}" for i in range(count) for name in names}


DECODER = modules(
    "language_model.layers",
    2,
    [f"{'self_attn' if i < 4 else 'mlp'}.{name}" for i, name in enumerate(PROJECTIONS)],
)
TOWER = modules(
    "visual.blocks", 3, ["attn.qkv", "attn.proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
)
MERGER = {"model.visual.merger.mlp.0", "model.visual.merger.mlp.2"}

TARGETS = [
    ({}, DECODER),
    (dict(vision_lora=True), DECODER | TOWER | MERGER),
    (dict(lora_target_modules="up_proj"), modules("language_model.layers", 2, ["mlp.up_proj"])),
    (dict(lora_target_modules="visual.blocks.[0-9]+.attn.qkv"), modules("visual.blocks", 3, ["attn.qkv"])),
    (
        dict(lora_target_modules="(?!.*visual).*up_proj|.*merger.mlp.0", vision_lora=True),
        modules("language_model.layers", 2, ["mlp.up_proj"]) | {"model.visual.merger.mlp.0"},
    ),
    (dict(lora_target_modules="attn.proj"), modules("visual.blocks", 3, ["attn.proj"])),
    (
        dict(lora_target_modules=r".*\.0\.self_attn\.[qv]_proj"),
        {n for n in DECODER if n.endswith(("0.self_attn.q_proj", "0.self_attn.v_proj"))},
    ),
    (
        dict(lora_target_modules="all", lora_namespan_exclude="['lm_head', 'mlp']"),
        {name for name in DECODER if "mlp" not in name} | {"model.language_model.embed_tokens"},
    ),
    (
        dict(lora_target_modules="all", num_lora_modules=3),
        {
            "model.language_model.layers.1.mlp.up_proj",
            "model.language_model.layers.1.mlp.down_proj",
            "lm_head",
        },
    ),
]


@pytest.mark.parametrize(("flags", "expected"), TARGETS)
def test_targets(flags, expected, data, tmp_path):
    flags = dict(flags, lora_enable=True, per_device_train_batch_size=1)
    _, gradients = our_step(checkpoint("qwen2.5-vl"), data, tmp_path / "out", **flags)
    assert {name.split(".lora_")[0] for name in gradients} == expected


def test_an_adapter_on_vision_attention_alone_learns_and_loads_in_peft(data, tmp_path):
    import peft

    folder = checkpoint("qwen2.5-vl")
    flags = dict(lora_enable=True, vision_lora=True, lora_target_modules="qkv,attn.proj", lora_rank=3)
    flags |= dict(model_name_or_path=folder, data_path=data, learning_rate=1e-2, lr_scheduler_type="constant")
    flags |= dict(per_device_train_batch_size=5, logging_steps=1, weight_decay=0)
    train(**flags, output_dir=tmp_path / "one", max_steps=1)
    done = train(**flags, output_dir=tmp_path / "three", max_steps=3)
    assert "merged before vLLM can serve it, since it adapts the vision tower" in done.stdout + done.stderr

    first, last = (
        peft.PeftModel.from_pretrained(reference.load(folder), tmp_path / n) for n in ("one", "three")
    )
    changed = {
        name
        for (name, a), b in zip(first.named_parameters(), last.parameters(), strict=True)
        if not a.equal(b)
    }
    targets = modules("visual.blocks", 3, ["attn.qkv", "attn.proj"])
    assert set(map(reference.plain_name, changed)) == {f"{t}.lora_{f}.weight" for t in targets for f in "AB"}

    losses = reference.log(tmp_path / "three")
    samples = reference.dump(folder, data, tmp_path / "dump")
    assert reference.backward(first, samples) == pytest.approx(losses[1], abs=reference.LOSS_TOLERANCE)
    assert losses[2] < losses[1] < losses[0]


def test_dropout_has_the_gradient_of_its_own_loss_however_it_is_packed(data, tmp_path):
    folder, adapter = checkpoint("qwen2.5-vl"), tmp_path / "adapter"
    targets = [*PROJECTIONS, "qkv", "proj", "mlp.2", "lm_head"]
    reference.with_adapter(reference.load(folder), adapter, target_modules=targets, lora_dropout=0.3)

    def step(name, adapter=adapter, **flags):
        return our_step(folder, data, tmp_path / name, adapter=adapter, **flags)

    loss, gradients = step("packed")
    assert abs(step("without", lora_dropout=0)[0] - loss) > 1e-3
    assert abs(step("other seed", seed=1)[0] - loss) > 1e-4
    longest = max(len(sample["input_ids"]) for sample in reference.dump(folder, data, tmp_path / "dump"))
    assert_close(step("apart", pack_tokens=longest, recomputation=4)[1], gradients, tolerance=2e-5)

    def loss_after(change):
        moved = shutil.copytree(adapter, tmp_path / "moved", dirs_exist_ok=True)
        reference.move_weights(moved / "adapter_model.safetensors", change)
        shutil.rmtree(tmp_path / "moved-out", ignore_errors=True)
        return step("moved-out", adapter=moved)[0]

    for part in ("lora_A", "lora_B", "visual"):
        reference.assert_slope(loss_after, {name: g for name, g in gradients.items() if part in name})


REFUSALS = [
    (
        dict(lora_enable=True, lora_target_modules="q_prj"),
        "'q_prj' matches no linear layer or embedding; this model has attn.qkv",
    ),
    (dict(lora_enable=True, lora_target_modules="(q"), "is not a regular expression"),
    (dict(lora_enable=True, lora_exclude_modules="proj"), "leaves no module to adapt"),
    (dict(lora_enable=True, lora_target_modules="q_proj", vision_lora=True), "no module of the tower"),
    (dict(lora_enable=True, freeze_llm=False), "contradicts --freeze_llm False"),
    (
        dict(lora_enable=True, vision_lora=True, freeze_vision_tower=False),
        "contradicts --freeze_vision_tower",
    ),
    (dict(vision_lora=True), "--vision_lora needs --lora_enable"),
    (dict(lora_rank=8), "--lora_rank needs --lora_enable"),
    (dict(unfreeze_topk_llm=1), "needs --freeze_llm"),
    (dict(unfreeze_topk_vision=9, freeze_vision_tower=True), "only 2 such layers"),
    (dict(freeze_llm=True, freeze_vision_tower=True, freeze_merger=True), "nothing to train"),
    (dict(freeze_llm=True, modules_to_save="head"), "'head' matches no module"),
    (
        dict(freeze_llm=True, additional_special_tokens="<|new|>"),
        "add --modules_to_save embed_tokens,lm_head",
    ),
    (dict(bits=4), "add --lora_enable or --freeze_llm"),
    (dict(bits=5), "must be 4, 8 or 16"),
    (dict(loss_type="focal_loss"), "is for --task classify"),
    (dict(focal_gamma=2), "--focal_gamma needs --loss_type"),
    (dict(mlp_head_dim=8), "need --task classify"),
]


@pytest.mark.parametrize(("flags", "message"), REFUSALS)
def test_contradictions_are_refused_before_the_first_step(flags, message, data, tmp_path):
    done = train(
        model_name_or_path=checkpoint(), data_path=data, output_dir=tmp_path / "out", status=2, **flags
    )
    assert message in done.stderr
    assert not list(tmp_path.glob("out/*.safetensors"))
