"""Quantised weights against bitsandbytes, and FP8 against PyTorch.

The fixture holds what bitsandbytes 0.50.2 gave. With that package and tests/ on PYTHONPATH, running this file
writes it again.
"""

import sys
import types

import numpy as np
import pytest
from support.programs import ROOT, run, tool

FIXTURE = ROOT / "tests/fixtures/bitsandbytes.npz"
FORMATS = ["nf4", "nf4-nested", "fp4", "fp4-nested", "int8"]
# A ragged matrix in full, and of one with several groups of scales, a few values from every block.
SAMPLES = {"ragged": (21, 50, 1), "large": (200, 256, 23)}


def weights(rows, columns):
    """With outliers, so that the blocks' scales span several decades."""
    generator = np.random.RandomState(rows)
    return (0.02 * np.exp(generator.randn(rows, 1)) * generator.randn(rows, columns)).astype(np.float32)


def through(format_name, matrix, folder):
    path = folder / "matrix"
    matrix.tofile(path)
    run(tool("train/codes"), format_name, *matrix.shape, path)
    return np.fromfile(path, np.float32)


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("format_name", FORMATS)
def test_quantised_weights(format_name, sample, tmp_path):
    rows, columns, step = SAMPLES[sample]
    found = through(format_name, weights(rows, columns), tmp_path)[::step]
    with np.load(FIXTURE) as wanted:
        np.testing.assert_allclose(found, wanted[f"{format_name} {sample}"], rtol=1e-5)


@pytest.mark.reference
@pytest.mark.parametrize(("format_name", "bits"), [("nf4-nested", 4), ("int8", 8)])
def test_the_reference_of_the_gpu_tests(format_name, bits):
    import torch
    from support.adapters import dequantised

    rows, columns, step = SAMPLES["large"]
    found = dequantised(torch.from_numpy(weights(rows, columns)), bits).numpy().ravel()[::step]
    with np.load(FIXTURE) as wanted:
        np.testing.assert_allclose(found, wanted[f"{format_name} large"], rtol=1e-5)


@pytest.mark.reference
@pytest.mark.parametrize(("name", "torch_name"), [("e4m3", "float8_e4m3fn"), ("e5m2", "float8_e5m2")])
def test_fp8_rounds_every_bf16_value_in_its_range_and_its_neighbours(name, torch_name, tmp_path):
    """Every tie is a bf16 value, so the float32 values beside them decide the rounding too."""
    import torch

    dtype = getattr(torch, torch_name)
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float()
    values = torch.cat([values, *(values.nextafter(torch.tensor(end)) for end in (-np.inf, np.inf))])
    values = values[(values.abs() <= torch.finfo(dtype).max) | values.isnan()]
    matrix = torch.nn.functional.pad(values, (0, -len(values) % 100)).view(-1, 100)  # ragged tiles
    np.testing.assert_array_equal(through(name, matrix.numpy(), tmp_path), matrix.to(dtype).float().flatten())


def by_bitsandbytes(format_name, matrix):
    """By its plain PyTorch kernels, which pick the nearest code as its CUDA ones do. Those for the CPU look a
    nested scale up in a table of 65,536 steps, which sometimes gives the neighbouring code."""
    sys.modules["bitsandbytes.backends.cpu.ops"] = types.ModuleType("ops")
    import torch
    from bitsandbytes import functional

    matrix = torch.from_numpy(matrix)
    if format_name == "int8":
        return functional.int8_vectorwise_dequant(*functional.int8_vectorwise_quant(matrix)[:2])
    kind, _, nested = format_name.partition("-")
    coded = functional.quantize_4bit(matrix, quant_type=kind, compress_statistics=bool(nested))
    return functional.dequantize_4bit(*coded)


if __name__ == "__main__":
    np.savez_compressed(
        FIXTURE,
        **{
            f"{name} {sample}": by_bitsandbytes(name, weights(rows, columns)).numpy().ravel()[::step]
            for name in FORMATS
            for sample, (rows, columns, step) in SAMPLES.items()
        },
    )
