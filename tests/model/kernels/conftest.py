import pytest
from triton_interpreter import interpreted


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where the kernels run. An operation's `reference` is PyTorch on that same device."""
    if request.param == "cuda":
        yield "cuda"
    else:
        with interpreted():
            yield "cpu"
