"""Runs each cmocka program in an empty folder. VLTUNE_ROOT leads it to the fixtures."""

import pytest
from support.programs import BUILD, ROOT, run

PROGRAMS = sorted(str(path.relative_to(ROOT).with_suffix("")) for path in ROOT.glob("tests/unit/**/*.c"))


@pytest.mark.parametrize("program", PROGRAMS)
def test_program(program, tmp_path):
    assert "[  PASSED  ]" in run(BUILD / program, cwd=tmp_path, env={"VLTUNE_ROOT": str(ROOT)}).stderr
