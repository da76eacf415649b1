import json
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.support import CMBRL, program, wait_until


@contextmanager
def started(*command, **options):
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def start():
    """Starts a command in the background, and kills it with its children after the test."""
    with ExitStack() as stack:
        yield lambda *command, **options: stack.enter_context(started(*command, **options))


@pytest.fixture(scope="module")
def ui():
    """`cmbrl ui` over the tests' stores. Runs find it by themselves."""
    from cmbrl.flows.servers import answers, free_port

    file = Path(os.environ["CMBRL_HOME"], "ui.json")
    ports = [f"--{name}-port={free_port()}" for name in ("prefect", "mlflow")]
    with started(*CMBRL, "ui", *ports) as process:
        wait_until(lambda: file.exists() or process.poll() is not None)
        addresses = json.loads(file.read_bytes())
        yield addresses
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert not any(map(answers, addresses.values()))


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        yield browser.new_page(viewport={"width": 1400, "height": 900})
        browser.close()
