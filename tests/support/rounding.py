"""Judges rounded gradients by how far PyTorch's own land from float32 when it rounds the same way."""

import contextlib
import functools

import torch

from support import reference

BOUND = 2


def to_fp8(x, dtype):
    """Rounded with one scale, which puts the largest magnitude on the format's largest value."""
    x, most = x.float(), torch.finfo(dtype).max
    scale = x.abs().max().clamp(min=1e-30) / most
    return (x / scale).clamp(-most, most).to(dtype).float() * scale


class Fp8Matmul(torch.autograd.Function):
    """The usual recipe: E4M3 for inputs and weights, E5M2 for gradients, and float32 sums."""

    @staticmethod
    def forward(context, x, weight):
        rounded = [to_fp8(tensor, torch.float8_e4m3fn) for tensor in (x, weight)]
        context.save_for_backward(*rounded)
        return (rounded[0] @ rounded[1].T).to(x.dtype)

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        rounded = to_fp8(gradient, torch.float8_e5m2)
        of_weight = rounded.flatten(0, -2).T @ x.flatten(0, -2)
        return (rounded @ weight).to(gradient.dtype), of_weight.to(gradient.dtype)


def fp8_linear(module, x):
    y = Fp8Matmul.apply(x, module.weight)
    return y if module.bias is None else y + module.bias


@contextlib.contextmanager
def fp8_blocks(model):
    """Within it, the large matmuls of the tower's and the decoder's blocks are made in FP8."""
    chosen = [
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and (".blocks." in name or ".layers." in name)
        and not ("lora_" in name or "abstractor" in name)
    ]
    for module in chosen:
        module.forward = functools.partial(fp8_linear, module)
    yield
    for module in chosen:
        del module.forward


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

    def pytorch_distances(self, fp8, repeats):
        if (fp8, repeats) not in self.measured:
            with fp8_blocks(self.model) if fp8 else contextlib.nullcontext():
                reference.backward(self.model, self.samples * repeats)
            self.measured[fp8, repeats] = self.distances(reference.gradients(self.model))
            self.model.zero_grad()
        return self.measured[fp8, repeats]

    def check(self, gradients, fp8=False, repeats=1):
        """`gradients` are of a step over the samples, so many times over. Prints the worst ratios."""
        ours, theirs = self.distances(gradients), self.pytorch_distances(fp8, repeats)
        assert not [name for name, distance in ours.items() if not distance < float("inf")]
        rows = sorted(((ours[name] / max(theirs[name], 1e-30), name) for name in ours), reverse=True)
        print(f"\n  median ratio {rows[len(rows) // 2][0]:.2f} over {len(rows)} tensors; the worst:")
        for ratio, name in rows[:3]:
            relative = ours[name] / max(self.exact[name].norm().item(), 1e-30)
            print(f"  {ratio:5.2f}  (relative distance {relative:.1e})  {name}")
        assert rows[0][0] <= BOUND, rows[0]
