"""Judges rounded gradients by how far PyTorch's own land from float32 when it rounds the same way."""

import contextlib
import functools
import re

import torch

from support import reference

BOUND = 2
DEEP_STACK = 8


def to_fp8(x, dtype):
    """Rounded with one scale, which puts the largest magnitude on the format's largest value."""
    x, most = x.float(), torch.finfo(dtype).max
    scale = x.abs().max().clamp(min=1e-30) / most
    return (x / scale).clamp(-most, most).to(dtype).float() * scale


class Fp8Matmul(torch.autograd.Function):
    """The usual recipe: E4M3 for inputs and weights, E5M2 for gradients, and float32 sums."""

    @staticmethod
    def forward(context, x, weight, backward_only):
        rounded = [to_fp8(tensor, torch.float8_e4m3fn) for tensor in (x, weight)]
        context.save_for_backward(*rounded)
        return x @ weight.T if backward_only else (rounded[0] @ rounded[1].T).to(x.dtype)

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        rounded = to_fp8(gradient, torch.float8_e5m2)
        of_weight = rounded.flatten(0, -2).T @ x.flatten(0, -2)
        return (rounded @ weight).to(gradient.dtype), of_weight.to(gradient.dtype), None


def fp8_linear(module, backward_only, x):
    y = Fp8Matmul.apply(x, module.weight, backward_only)
    return y if module.bias is None else y + module.bias


def block_of(name):
    """The name of the stack that a module or a tensor is in, and its block's number; or None."""
    found = re.match(r"(.*\b(?:blocks|layers))\.(\d+)\.", name)
    return (found[1], int(found[2])) if found and "abstractor" not in name else None


def is_in_tower(name):
    return bool(block_of(name) and re.search("visual|vision", name))


@contextlib.contextmanager
def fp8_blocks(model, tower_trains):
    """Within it, those matmuls are made in FP8 that docs/tuning.md lists."""
    linears = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and block_of(name) and "lora_" not in name
    }
    last = dict(sorted(map(block_of, linears)))
    for name, module in linears.items():
        stack, number = block_of(name)
        deep = last[stack] + 1 >= DEEP_STACK
        if is_in_tower(name):
            backward_only = tower_trains or (deep and number == 0)
        elif re.search(r"\.([qkv]_proj|in_proj_)", name):
            continue
        else:
            backward_only = ".mlp." not in name or (deep and number in (0, last[stack]))
        module.forward = functools.partial(fp8_linear, module, backward_only)
    yield
    for module in linears.values():
        vars(module).pop("forward", None)


class Yardstick:
    """A model's float32 step, and PyTorch's distances from it in `dtype`, which the model is left in."""

    def __init__(self, model, samples, dtype):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self.model, self.samples, self.measured = model, samples, {}
        self.loss, self.exact = reference.backward(model, samples), reference.gradients(model)
        model.zero_grad()
        # Only the weights change their type: rotary frequencies stay float32, as from_pretrained leaves them.
        for tensor in model.parameters():
            tensor.data = tensor.data.to(dtype)

    def distances(self, gradients):
        return {
            name: (tensor.to(self.exact[name].device) - self.exact[name]).norm().item()
            for name, tensor in gradients.items()
        }

    def pytorch_distances(self, fp8, repeats, tower_trains=False):
        key = (fp8, fp8 and tower_trains, repeats)
        if key not in self.measured:
            with fp8_blocks(self.model, tower_trains) if fp8 else contextlib.nullcontext():
                reference.backward(self.model, self.samples * repeats)
            self.measured[key] = self.distances(reference.gradients(self.model))
            self.model.zero_grad()
        return self.measured[key]

    def compare(self, gradients, fp8=False, repeats=1):
        """For each tensor: our distance, PyTorch's, and its norm. The step had the samples so many times."""
        tower_trains = any(map(is_in_tower, gradients))
        ours, theirs = self.distances(gradients), self.pytorch_distances(fp8, repeats, tower_trains)
        assert not [name for name, distance in ours.items() if not distance < float("inf")]
        return {name: (ours[name], theirs[name], self.exact[name].norm().item()) for name in ours}

    def check(self, gradients, fp8=False, repeats=1):
        judge(self.compare(gradients, fp8, repeats))


def judge(compared, bound=BOUND):
    """Takes what Yardstick.compare() gives, and prints the worst ratios."""
    rows = sorted(
        (
            (ours / max(theirs, 1e-30), ours / max(norm, 1e-30), name)
            for name, (ours, theirs, norm) in compared.items()
        ),
        reverse=True,
    )
    print(f"\n  median ratio {rows[len(rows) // 2][0]:.2f} over {len(rows)} tensors; the worst:")
    for ratio, relative, name in rows[:3]:
        print(f"  {ratio:5.2f}  (relative distance {relative:.1e})  {name}")
    assert rows[0][0] <= bound, rows[0]
