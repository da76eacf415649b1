import signal
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from cmbrl.flows.tracking_process import Tracking
from tests.support import call

SCRIPT = """
import signal, sys, time, types
from cmbrl.flows.cli import main

class Finalised:
    def __del__(self):
        {fault}

def command(args):
    {handlers}
    Finalised()
    time.sleep({seconds})

sys.modules["cmbrl.flows.commands.ui"] = types.SimpleNamespace(main=command)
sys.exit(main(["ui"]))
"""
TERMINATE = """
    from prefect.exceptions import TerminationSignal
    def terminate(number, frame):
        raise TerminationSignal(number)
    signal.signal(signal.SIGTERM, terminate)
"""


@pytest.mark.parametrize(
    ("name", "handlers", "status"),
    [
        ("SIGINT", "signal.signal(signal.SIGINT, signal.default_int_handler)", 130),
        (
            "SIGUSR1",
            "signal.signal(signal.SIGINT, signal.SIG_IGN); "
            "signal.signal(signal.SIGUSR1, signal.default_int_handler)",
            130,
        ),
        ("SIGTERM", TERMINATE, 1),
    ],
    ids=["Ctrl-C", "cancel in the background", "cancel of a served sweep"],
)
def test_a_signal_that_lands_in_a_finaliser_still_stops_the_command(name, handlers, status):
    fault = f"signal.raise_signal(signal.{name})"
    script = SCRIPT.format(fault=fault, handlers=handlers, seconds=60)
    output = call(sys.executable, "-c", script, status=status)
    assert ("TerminationSignal" if name == "SIGTERM" else "Interrupted.") in output
    assert "Exception ignored" not in output


def test_another_error_in_a_finaliser_is_shown_and_stops_nothing():
    script = SCRIPT.format(fault="raise ValueError('It broke.')", handlers="", seconds=0.5)
    assert "It broke." in call(sys.executable, "-c", script)


@pytest.mark.parametrize("presses", [1, 2])
def test_only_the_first_ctrl_c_waits_for_the_logging(presses, monkeypatch):
    noticed, stopped, order = threading.Event(), threading.Event(), []

    def write(_):
        for _ in range(presses):
            time.sleep(0.3)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            noticed.wait(60)
        stopped.wait(0.3 if presses == 1 else 60)
        order.append("written")

    def stop():
        order.append("stopped")
        stopped.set()

    def log():
        with Tracking() as tracking:
            try:
                tracking.call(write)
            finally:
                noticed.set()

    signal.siginterrupt(signal.SIGINT, False)  # As Polars does.
    worker = SimpleNamespace(call=lambda work: (work(None), None), stop=stop)
    monkeypatch.setattr("cmbrl.flows.tracking_process.Worker", lambda: worker)
    with pytest.raises(KeyboardInterrupt):
        log()
    assert order[0] == ("written" if presses == 1 else "stopped")
