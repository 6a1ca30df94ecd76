import pytest

from mirgemm.profiling.cli import main


@pytest.fixture
def profile(capsys):
    """Runs `mirgemm-profile`, and gives its status, output and errors."""

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run
