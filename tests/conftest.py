"""Shared by all tests: the summary line, and settings that keep the references quiet and offline."""

import os
import signal

import pytest

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault(
    "LSAN_OPTIONS", f"suppressions={os.path.dirname(__file__)}/support/lsan.supp:print_suppressions=0"
)
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Under nohup, the programs would inherit this signal as ignored. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Indexes go to a folder of this run, not to the user's."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def pytest_unconfigure(config):
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None or hasattr(config, "workerinput"):
        return

    def count(*outcomes):
        return sum(len(reporter.stats.get(outcome, [])) for outcome in outcomes)

    print(f"{count('passed')} passed, {count('failed', 'error')} failed, {count('skipped')} skipped")
