"""What PyTorch needs to follow QLoRA and adapters' dropout on a machine without bitsandbytes."""

import itertools
import re

import torch

from support.reference import DELTA_NET, PROJECTIONS


def decoder_modules(model, suffix=""):
    """The decoder's projections, layer by layer in the order in which vltune numbers their masks."""
    ends = tuple(f".{projection}{suffix}" for projection in [*DELTA_NET, *PROJECTIONS])
    found = [(name, module) for name, module in model.named_modules() if name.endswith(ends)]
    found = [(name, module) for name, module in found if "language_model" in name or "text_model" in name]

    def place(name):
        return int(name.split("layers.")[1].split(".")[0]), [name.endswith(end) for end in ends].index(True)

    return [module for name, module in sorted(found, key=lambda item: place(item[0]))]


def on_levels(values, levels, block):
    """Each block is scaled by its largest magnitude. Returns the nearest levels, and the scales."""
    blocks = torch.nn.functional.pad(values, (0, -len(values) % block)).view(-1, block)
    scales, levels = blocks.abs().amax(1, keepdim=True), levels.to(values.device)
    return levels[torch.bucketize(blocks * (1 / scales), (levels[1:] + levels[:-1]) / 2)], scales


def normal_levels():
    """NF4's: evenly spaced quantiles of a normal distribution, 7 below zero and 8 above."""
    below, above = (torch.special.ndtri(torch.linspace(0.9677083, 0.5, n + 1).double()[:-1]) for n in (7, 8))
    return (torch.cat([-below, torch.zeros(1), above.flip(0)]) / above[0]).float()


def scale_levels():
    """Those of a nested scale's byte: seven decades, each with twice the steps of the one below."""
    edges = [torch.linspace(0.1, 1, 2**decade + 1) for decade in range(7)]
    positive = torch.cat([10.0 ** (i - 6) * (edge[1:] + edge[:-1]) / 2 for i, edge in enumerate(edges)])
    return torch.cat([-positive.flip(0), torch.zeros(1), positive, torch.ones(1)])


def dequantised(weight, bits):
    """`weight` after int8, or after NF4 with nested scales. tests/parity holds this to bitsandbytes."""
    if bits == 8:
        scales = weight.abs().amax(1, keepdim=True)
        return (weight * (torch.tensor(127.0) / scales)).round() * scales / 127
    units, scales = on_levels(weight.flatten(), normal_levels(), 64)
    mean = scales.mean()
    nested = (
        torch.mul(*on_levels(scales.flatten() - mean, scale_levels(), 256)).flatten()[: len(scales)] + mean
    )
    return (units * nested[:, None]).flatten()[: weight.numel()].view_as(weight)


def quantise_decoder(model, bits):
    """All matrices of the decoder's layers but the routers' and the shared experts' gates."""
    for name, tensor in model.named_parameters():
        if re.search(r"(language|text)_model.*layers.*_proj", name) and tensor.ndim > 1:
            tensor.data = dequantised(tensor.data.flatten(0, -2), bits).view_as(tensor)
    return model


def signed(number):
    return (number + 2**63) % 2**64 - 2**63


def splitmix64(key, counter):
    """On int64 tensors, whose products wrap and whose shifts keep the sign."""

    def mixed(bits, shift):
        return bits ^ (bits >> shift & (1 << 64 - shift) - 1)

    bits = key + (torch.as_tensor(counter) + 1) * signed(0x9E3779B97F4A7C15)
    bits = mixed(bits, 30) * signed(0xBF58476D1CE4E5B9)
    return mixed(mixed(bits, 27) * signed(0x94D049BB133111EB), 31)


def use_our_masks(model, samples, probability, seed=42):
    """Makes the decoder's adapters drop what vltune does in step 1 with --shuffle False.

    The model must then be called on the samples in their order, any number of times over.
    """

    def dropper(number):
        calls = itertools.count()

        def drop(x):
            sample_key = splitmix64(splitmix64(splitmix64(seed, 0), next(calls) % len(samples)), 0)
            tokens, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
            bits = splitmix64(splitmix64(sample_key, tokens)[:, None] + splitmix64(0, number), columns)
            return x * ((bits >> 40 & 2**24 - 1) / 2**24 >= probability) / (1 - probability)

        return drop

    for number, module in enumerate(decoder_modules(model, ".lora_dropout.default")):
        module.forward = dropper(number)
    return model
