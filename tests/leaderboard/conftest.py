import pytest

from .synthetic import demo_runs


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """A folder of runs that tests must not change."""
    return demo_runs(tmp_path_factory.mktemp("runs"))
