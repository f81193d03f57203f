"""The training workloads: which model, what trains, and the samples of one step."""

import random
from dataclasses import dataclass, replace

SAMPLES_PER_STEP = 32


@dataclass(frozen=True)
class Shape:
    """One sample: a picture, or a clip of `frames` frames, and text."""

    width: int
    height: int
    labelled: int
    tokens: int = 0  # in all; 0 means a short question
    frames: int = 0


@dataclass(frozen=True)
class Workload:
    preset: str
    trains: str
    shapes: tuple[Shape, ...]
    peer_micro_batch: int  # the fastest that fits; 0 makes the peer pack
    state_precision: str = "fp32"
    more_flags: tuple[str, ...] = ()
    held_multiprocessors: int = 0  # by another kernel, as NCCL holds them
    peers: tuple[str, ...] = ("compiled",)  # none if peer.py cannot run the model at its best
    reuses_features: bool = False  # the second of two epochs is timed, beside the first

    def flags(self) -> list[str]:
        choices = {"llm": ["--freeze_vision_tower"], "all": [], "lora": ["--lora_enable"]}
        choices["attention-lora"] = ["--lora_enable", "--lora_target_modules=q_proj,k_proj,v_proj,o_proj"]
        choices["mplug-lora"] = [
            "--lora_enable",
            "--lora_rank=8",
            "--lora_alpha=32",
            "--lora_dropout=0.05",
            "--lora_target_modules=q_proj,v_proj",
        ]
        return [*choices[self.trains], "--state_precision", self.state_precision, *self.more_flags]


def mixed_shapes() -> tuple[Shape, ...]:
    """Pictures from icons to pages, with answers from a word to an essay."""
    draw = random.Random(0)
    return tuple(
        Shape(28 * draw.randint(8, 56), 28 * draw.randint(8, 44), labelled=round(8 * 128 ** draw.random()))
        for _ in range(SAMPLES_PER_STEP)
    )


SCREENSHOTS = (Shape(1288, 728, labelled=128, tokens=1536),) * SAMPLES_PER_STEP
TILED = (Shape(1288, 728, labelled=128, tokens=1024),) * SAMPLES_PER_STEP  # 13 tiles each
CHATS = (Shape(644, 476, labelled=512, tokens=1024),) * SAMPLES_PER_STEP
CLIPS = tuple(Shape(644, 364, labelled=128, frames=4 + 4 * (i % 4)) for i in range(SAMPLES_PER_STEP))

NOTES = (Shape(448, 224, labelled=64, tokens=288),) * 8

WORKLOADS = {
    "2b-llm": Workload("qwen2-vl-2b", "llm", SCREENSHOTS, 8),
    "2b-all": Workload("qwen2-vl-2b", "all", SCREENSHOTS, 4),
    "2b-lora": Workload("qwen2-vl-2b", "lora", SCREENSHOTS, 8),
    "3b-llm": Workload("qwen2.5-vl-3b", "llm", SCREENSHOTS, 4),
    "7b-llm": Workload("qwen2-vl-7b", "llm", SCREENSHOTS, 2, state_precision="bf16"),
    "7b-lora": Workload("qwen2-vl-7b", "lora", SCREENSHOTS, 4),
    "qwen3-2b-llm": Workload("qwen3-vl-2b", "llm", SCREENSHOTS, 8),
    "2b-mixed": Workload("qwen2-vl-2b", "llm", mixed_shapes(), 0),
    "2b-video": Workload("qwen2-vl-2b", "llm", CLIPS, 0),
    "qwen3.5-2b-llm": Workload("qwen3.5-2b", "llm", SCREENSHOTS, 1, peers=()),
    "qwen3.5-9b-lora": Workload("qwen3.5-9b", "lora", SCREENSHOTS, 1, peers=()),
    "30b-a3b-lora": Workload("qwen3-vl-30b-a3b", "attention-lora", SCREENSHOTS, 1, peers=()),
    "smolvlm-all": Workload("smolvlm-256m", "all", TILED, 8),
    "smolvlm-lora": Workload("smolvlm-256m", "lora", TILED, 16),
    "2b-small": Workload("qwen2-vl-2b", "lora", NOTES, 8, more_flags=("--vision_lora",), peers=()),
    "7b-small": Workload(
        "qwen2-vl-7b",
        "lora",
        NOTES,
        8,
        more_flags=("--vision_lora", "--bits=4", "--memory_limit_gib=8"),
        peers=(),
    ),
    "mplug-7b-lora": Workload("mplug-owl-7b", "mplug-lora", CHATS, 0, peers=()),
}
# A variant has the samples and the peers' figures of the workload before its "+".
WORKLOADS |= {
    "2b-llm+fp8": replace(WORKLOADS["2b-llm"], more_flags=("--fp8",)),
    "7b-llm+fp8": replace(WORKLOADS["7b-llm"], more_flags=("--fp8",)),
    "2b-llm+lean": replace(
        WORKLOADS["2b-llm"], state_precision="bf16", more_flags=("--recomputation=4",), peers=("recipe",)
    ),
    "2b-llm+neighbour": replace(WORKLOADS["2b-llm"], held_multiprocessors=16, peers=()),
    "30b-a3b-lora+4bit": replace(WORKLOADS["30b-a3b-lora"], more_flags=("--bits=4", "--memory_limit_gib=24")),
    "30b-a3b-lora+experts": replace(WORKLOADS["30b-a3b-lora"], trains="lora"),
    "2b-lora+dropout": replace(
        WORKLOADS["2b-lora"], more_flags=("--lora_rank=64", "--lora_dropout=0.05"), peers=()
    ),
    "2b-lora+features": replace(WORKLOADS["2b-lora"], reuses_features=True, peers=()),
    "7b-small+lean": replace(
        WORKLOADS["7b-small"],
        more_flags=(*WORKLOADS["7b-small"].more_flags, "--quantize_vision_tower", "--optim=adamw_8bit"),
    ),
    "2b-llm+exact": replace(WORKLOADS["2b-llm"], more_flags=("--full_determinism",)),
    "2b-all+exact": replace(WORKLOADS["2b-all"], more_flags=("--full_determinism",)),
}
