"""A model's JSON files are edited between a stop and the resume."""

import json
import shutil

import pytest
from support import tiled
from support.data import chat, write_records
from support.inspecting import tiny_model
from support.runs import Job

# The file and the path of keys in it, the new value, and how the refusal names the change.
EDITS = {
    "qwen2.5-vl": [
        ("config/rope_theta", 5000.0, "rope_theta is 1000000 there but 5000 now"),
        ("config/rms_norm_eps", 0.01, "rms_norm_eps is 1e-06 there but 0.01 now"),
        ("config/rope_scaling/mrope_section", [12, 10, 10], "is [8, 12, 12] there but [12, 10, 10] now"),
        ("config/pad_token_id", 65, "pad_token_id is -1 there but 65 now"),
        ("config/vision_config/num_heads", 4, "the tower's number of heads is 2 there but 4 now"),
        ("config/vision_config/window_size", 28, "window_size is"),
        ("config/vision_config/fullatt_block_indexes", [0], "fullatt_block_indexes is"),
        ("preprocessor_config/image_mean", [0.5] * 3, "there but [0.5, 0.5, 0.5] now"),
        ("preprocessor_config/image_std", [0.25] * 3, "there but [0.25, 0.25, 0.25] now"),
        ("preprocessor_config/do_resize", False, "do_resize is true there but false now"),
    ],
    "qwen3-vl": [
        ("config/vision_config/deepstack_visual_indexes", [1], "indexes is [0] there but [1] now"),
        ("config/vision_config/hidden_act", "gelu", "hidden_act is gelu_pytorch_tanh there but gelu now"),
        ("video_preprocessor_config/cap_pixels_per_frame", True, "max_video_tokens is 0 there but 768 now"),
    ],
    "smolvlm": [
        (
            "config/text_config/rope_scaling",
            tiled.SCALING,
            "but by 8, between 1 and 4 waves in 128 positions now",
        ),
        ("preprocessor_config/size/longest_edge", 64, "longest_edge is 128 there but 64 now"),
        ("preprocessor_config/do_image_splitting", False, "do_image_splitting is"),
    ],
    "qwen3.5-moe": [
        ("config/text_config/num_experts_per_tok", 3, "num_experts_per_tok is 2 there but 3 now"),
        ("config/text_config/rope_parameters/partial_rotary_factor", 0.5, "factor is 0.25 there but 0.5 now"),
    ],
    "mplug-owl": [
        ("config/visual_abstractor_config/attention_probs_dropout_prob", 0.5, "is 0.1 there but 0.5 now"),
        ("config/vision_config/layer_norm_eps", 0.1, "the tower's layer_norm_eps is 1e-06 there but 0.1 now"),
    ],
}


def edit(folder, place, value):
    name, *keys, last = place.split("/")
    path = folder / f"{name}.json"
    content = section = json.loads(path.read_text())
    for key in keys:
        section = section[key]
    section[last] = value
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("family", EDITS)
def test_each_change_of_results_is_named_and_others_pass(family, tmp_path):
    model = shutil.copytree(tiny_model(family), tmp_path / "model")
    data = write_records(tmp_path / "text.jsonl", [chat("Hi", "Hello")])
    flags = {"data_path": data, "max_steps": 3, "per_device_train_batch_size": 1}
    job = Job(tmp_path / "out", model_name_or_path=model, max_run_minutes=1e-9, **flags).run(75)
    edit(model, "config/use_cache", False)
    assert "warning" not in job.run(75).log

    for place, value, _ in EDITS[family]:
        edit(model, place, value)
    log = job.run(1).log
    assert [words for _, _, words in EDITS[family] if words not in log] == [], log
