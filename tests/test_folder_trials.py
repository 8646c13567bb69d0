"""Each accident to a folder, once. `make test-timm` runs those of timm."""

import pytest

from trials.folders.judge import CASES, can_run, run_folder


@pytest.mark.parametrize("number", range(len(CASES)), ids=[" / ".join(case) for case in CASES])
def test_an_accident_to_a_folder(number):
    if not can_run(number):
        pytest.skip("its library is not installed")
    assert run_folder(0, number)["said"] == []
