"""A pass that is abandoned, forked or interrupted. Each runs in a process of its own, which must end."""

import textwrap

import pytest

from tests.helpers import run_python
from tests.torch.numbered import write

pytestmark = pytest.mark.slow

START = """
import gc, os, signal, threading, time
import sparkfeat as sf
from sparkfeat.torch import Loader

on_encode = {}  # What to call, by the first of the rows.


class Watched(sf.Numeric):
    kind = "watched"

    def encode(self, fit, values):
        on_encode.pop(values[0].as_py(), lambda: None)()
        return super().encode(fit, values)


fitted = sf.fit([Watched("n", scale="none")], {"n": [0]})
loader = Loader(sys.argv[1], fitted, batch_size=1000, memory_mb=1, threads=2)
"""


def run(tmp_path, code):
    return run_python(START + textwrap.dedent(code), write(tmp_path, [(200_000, 5000)]), without=["pyspark"])


def test_an_abandoned_pass_may_be_collected_on_its_own_thread(tmp_path):
    code = """
        gc.disable()
        failures = []
        sys.unraisablehook = failures.append
        abandoned, collected = threading.Event(), threading.Event()
        cycle = [iter(loader)]
        cycle.append(cycle)
        on_encode[35_000] = lambda: (abandoned.wait(), gc.collect(), collected.set())  # In the second window.
        next(cycle[0])
        del cycle
        abandoned.set()
        collected.wait()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()
        print(failures, sum(len(batch["x_num"]) for batch in loader))
    """
    assert run(tmp_path, code) == "[] 200000"


def test_a_forked_process_is_told_how_to_go_on(tmp_path):
    code = """
        batches = iter(loader)
        next(batches)
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            try:
                list(batches)
            except sf.SparkfeatError as error:
                print("forked" in str(error))
            loader.load_state_dict(loader.state_dict())
            batches = loader
        print(sum(len(batch["x_num"]) for batch in batches), flush=True)
    """
    assert run(tmp_path, code).split() == ["True", "199000", "199000"]


def test_ctrl_c_is_a_keyboard_interrupt_whenever_it_comes(tmp_path):
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupts = 0
        for chunks_before in range(20):
            on_encode[5000 * chunks_before] = lambda: (os.kill(os.getpid(), signal.SIGINT), time.sleep(0.02))
            try:
                list(loader)
            except KeyboardInterrupt:
                interrupts += 1
            time.sleep(0.05)
        print(interrupts, sum(len(batch["x_num"].unique()) for batch in loader))
    """
    assert run(tmp_path, code) == "20 200000"
