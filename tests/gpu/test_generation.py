"""At the published widths, each step's logits are at most twice as far from float32 as PyTorch's own bf16.

The reference is one forward pass over the prompt and the answer that vltune drew.
"""

import copy
import json

import pytest
from support import reference
from support.gpu import DEVICE, MARKS, REHEARSING
from support.programs import train

pytestmark = [*MARKS, pytest.mark.reference]

NEW_TOKENS = 20  # more than a page
# Up to 16 rows and more take other matmuls, and many sequences no longer split their keys.
CASES = {
    "one_at_a_time": dict(max_num_seqs=1),
    "few": dict(num_return_sequences=4),
    "many": dict(num_return_sequences=3 if REHEARSING else 90),
    "adapter": dict(num_return_sequences=7, adapter=True),
    "4_bits": dict(adapter=True, bits=4),
}


def logits_of(model, sample, answer):
    """Those from which each token of the answer follows the sample's prompt."""
    import torch

    length = int((sample["labels"] == -100).nonzero()[-1]) + 1
    positions = sample["position_ids"][:, :length]
    later = (positions.max() + 1 + torch.arange(len(answer) - 1)).expand(3, -1)
    whole = sample | {
        "input_ids": torch.cat([sample["input_ids"][:length], answer[:-1]]),
        "position_ids": torch.cat([positions, later], 1),
    }
    with torch.no_grad():
        return model(**reference.inputs(model, whole)).logits[0, length - 1 :].float().cpu()


def media_tokens(model):
    if not hasattr(model, "config"):
        return [0]  # mPLUG-Owl's
    return [getattr(model.config, f"{kind}_token_id", -1) for kind in ("image", "video")]


@pytest.fixture(scope="module")
def base(folder, data, tmp_path_factory):
    return reference.load(folder), reference.dump(folder, data, tmp_path_factory.mktemp("dump"))


@pytest.mark.parametrize("case", CASES)
def test_each_steps_logits(case, base, folder, data, tmp_path):
    import torch
    from safetensors.torch import load_file
    from support import adapters
    from support.rounding import BOUND

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    flags, model, samples = dict(CASES[case]), copy.deepcopy(base[0]).to(DEVICE), base[1]
    if "bits" in flags:
        adapters.quantise_decoder(model, flags["bits"])
    if "adapter" in flags:
        flags["adapter"] = tmp_path / "adapter"
        targets = reference.targets_in(model, reference.DECODER)
        model = reference.with_adapter(model, flags["adapter"], r=16, **targets)
    flags |= dict(do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, dump_logits=tmp_path / "logits")
    lines = train(
        "predict", model_name_or_path=folder, data_path=data, device=DEVICE, **flags
    ).stdout.splitlines()
    assert not [line for line in lines if "error" in json.loads(line)]

    last = flags.get("num_return_sequences", 1) - 1
    ours = [load_file(tmp_path / f"logits/{record}-{last}.safetensors") for record in range(len(samples))]
    for found, sample in zip(ours, samples, strict=True):
        # transformers would take a drawn media token for a picture's place.
        count = int((~torch.isin(found["ids"], torch.tensor(media_tokens(base[0])))).cumprod(0).sum())
        found.update({name: tensor[: max(count, 1)] for name, tensor in found.items()})
        found["exact"] = logits_of(model, sample, found["ids"])
    for tensor in model.parameters():
        tensor.data = tensor.data.to(torch.bfloat16)
    exact = torch.cat([found["exact"] for found in ours])
    rounded = [logits_of(model, sample, found["ids"]) for found, sample in zip(ours, samples, strict=True)]
    distances = (torch.cat([found["logits"] for found in ours]) - exact).norm(dim=1)
    yardstick = (torch.cat(rounded) - exact).norm(dim=1)
    if any(".experts." in name for name in model.state_dict()):
        # Rounding changes a close choice of experts, at other steps for PyTorch than for us.
        levels = torch.tensor([0.25, 0.5, 1])
        ratios = distances.quantile(levels) / yardstick.quantile(levels)
    else:
        ratios = distances / yardstick
    print(f"\n  {case}: median ratio {ratios.median():.2f} over {len(exact)} steps, worst {ratios.max():.2f}")
    assert len(exact) > NEW_TOKENS
    assert ratios.max() <= BOUND
