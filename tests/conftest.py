import pytest

SLOW_FIXTURES = {"trained", "gpt2", "browser", "bridge_and_reference", "usual_result"}


def pytest_configure(config):
    """The process that hands tests to parallel workers runs none, and starts them sooner without importing torch."""
    if not config.getoption("numprocesses", None):
        config.pluginmanager.import_plugin("shared_fixtures")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Downloads and browsers are `slow`. In parallel runs, a group of tests stays in one process, so that what they
    share is made once: a group is those with the same slow fixture, or else the quick tests of one file."""
    for item in items:
        if item.get_closest_marker("pretrained") or "browser" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        groups = SLOW_FIXTURES & set(item.fixturenames)
        if not (groups or item.get_closest_marker("slow") or item.get_closest_marker("notebook")):
            groups = {item.path.stem}
        for name in groups:
            item.add_marker(pytest.mark.xdist_group(name))
