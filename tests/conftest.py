import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from support.programs import advice
from support.rig import Rig, clean_environment, need

# A test run started in the background inherits these as ignored, and would pass that on.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

REAL_HOME = Path.home()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rig(tmp_path):
    root = tmp_path.resolve()
    with mock.patch.dict(os.environ, clean_environment(root), clear=True):
        made = Rig(root)
        yield made
        for server in made.servers:
            server.close()


@pytest.fixture
def outside():
    """A folder that is neither in the project nor temporary, so that no sandbox opens it."""
    with tempfile.TemporaryDirectory(dir=REAL_HOME, prefix="quire-test-") as folder:
        yield Path(folder).resolve()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI every program is installed, so a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("QUIRE_TEST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipped: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    """The advice comes after the list of skips, where it is seen."""
    yield
    reasons = [report.longrepr[2] for report in terminalreporter.stats.get("skipped", ())]
    for line in advice(reasons):
        terminalreporter.write_line(line, yellow=True)


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    need("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = ("background-networking", "component-update", "sync", "quic", "gpu", "dev-shm-usage")
    for flag in ("headless", "no-first-run", *(f"disable-{name}" for name in quiet)):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


def pytest_collection_finish():
    """Keep the collector from walking all that the tests have imported, again and again."""
    gc.freeze()
