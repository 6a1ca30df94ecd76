import warnings

import pytest

from cutlass_plans.runtime.targets import parse_arch, warn_if_never_run


@pytest.mark.parametrize("spelling", ["sm_90a", "SM_90A", "sm90", "90a", " 9.0 "])
def test_a_target_may_be_spelled_as_people_do(spelling):
    assert parse_arch(spelling) == "sm_90a"


@pytest.mark.parametrize("spelling", ["sm_80", "sm_110a", "", "sm_90a; rm"])
def test_another_target_is_refused_with_the_supported_ones(spelling):
    with pytest.raises(ValueError, match="sm_90a, sm_100a, sm_103a, sm_120a, sm_121a"):
        parse_arch(spelling)


def test_blackwell_warns_once_and_hopper_never():
    warn_if_never_run.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for arch in ("sm_90a", "sm_120a", "sm_120a"):
            warn_if_never_run(arch)
    [warning] = caught
    assert "sm_120a" in str(warning.message) and "never run" in str(warning.message)
