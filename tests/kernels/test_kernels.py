"""Runs the kernel harness, which docs/kernels.md describes."""

import shutil

import pytest
from support.programs import BUILD, needs_gpu, run

HARNESS = BUILD / "tests/kernels/harness"


def test_the_cpu_table():
    assert "cases on the CPU, 0 failed" in run(HARNESS, "--cpu").stdout


def test_a_profile_passes_operations_on_and_rates_them():
    lines = run(HARNESS, "--cpu", "--quick", "--profile").stdout.splitlines()
    matmul = next(line.split() for line in lines if line.startswith("matmul 40 -> 72 "))
    assert (matmul[4], matmul[-1]) == ("3", "TFLOP/s")
    assert next(line for line in lines if line.startswith("swiglu 264 ")).endswith("GB/s")
    assert "100.0%" in next(line for line in lines if line.startswith("total "))


def test_a_timing():
    assert "GB/s" in run(HARNESS, "--cpu", "--time=0.01", "patches/").stdout


def test_a_name_that_matches_nothing_is_no_pass():
    assert "no case" in run(HARNESS, "--cpu", "no such kernel", status=2).stderr


@pytest.mark.gpu
@needs_gpu
def test_the_cuda_table():
    assert " 0 failed" in run(HARNESS, "--gpu").stdout


@pytest.mark.gpu
@needs_gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer")
def test_the_cuda_table_stays_in_its_memory():
    assert "0 errors" in run("compute-sanitizer", "--error-exitcode=1", HARNESS, "--gpu", "--quick").stdout
