import pytest
from model_support import INDEX, Sample


@pytest.mark.parametrize("name", INDEX)
def test_every_checkpoint_gives_its_expected_logits(name):
    Sample(name).assert_right()
