import pytest

from . import browsers
from .synthetic import demo_runs


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """A folder of runs that tests must not change."""
    return demo_runs(tmp_path_factory.mktemp("runs"))


# Not for the whole session: while Playwright is up, no other test could start an event loop.
@pytest.fixture(scope="module", params=["chromium", "firefox"])
def new_page(request, tmp_path_factory):
    with getattr(browsers, request.param)(tmp_path_factory.mktemp(request.param)) as opener:
        yield opener


@pytest.fixture
def page(new_page):
    """A `browsers.Page`, in each browser. An error in a page's script fails the test."""
    page = new_page()
    yield page
    assert not page.close()
