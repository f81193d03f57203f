"""Runs each cmocka program."""

import pytest
from support.programs import BUILD, ROOT, run

PROGRAMS = sorted(str(path.relative_to(ROOT).with_suffix("")) for path in ROOT.glob("tests/unit/**/*.c"))


@pytest.mark.parametrize("program", PROGRAMS)
def test_program(program, tmp_path):
    assert "[  PASSED  ]" in run(BUILD / program, cwd=tmp_path).stderr
