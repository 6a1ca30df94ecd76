import pytest

from cutlass_plans.gemm.params import TensorMap
from cutlass_plans.gemm.tensor_map import without_driver_fault

ONES = 2**64 - 1


@pytest.mark.parametrize(
    "rows, stride, driver, cleared",
    [(1023, 64, 13010, True), (1024, 64, 13010, False), (9, 8192, 13000, False), (1023, 64, 13020, False)],
)
def test_bit_85_is_cleared_for_a_tensor_that_spans_under_128_kib_on_an_old_driver(rows, stride, driver, cleared):
    found = without_driver_fault(TensorMap(*[ONES] * 16), 2, (64, rows, 1), (stride, 64), driver)
    assert int.from_bytes(found, "little") == 2**1024 - 1 - (cleared << 85)
