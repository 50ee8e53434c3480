"""Real processes, watched side by side, that work or only seem to."""

import os
import signal
import subprocess
import sys
import time

import pytest

from harness.node.activity import Activity

PRELUDE = """
import itertools, os, subprocess, sys, threading, time
def forever(action, pause=0.2):
    for n in itertools.count():
        action(n)
        time.sleep(pause)
def beside(*arguments):
    threading.Thread(target=forever, args=arguments, daemon=True).start()
def block():
    threading.Event().wait()
data, log = open(sys.executable, "rb", 0), open("own.log", "wb", 0)
"""
STUCK = {
    "thread_logs": "beside(lambda n: print('memory', n)); block()",
    "thread_logs_to_a_file": "beside(lambda n: log.write(b'loss is 3.1' * 9)); block()",
    "thread_prints_tables": "beside(lambda n: print('|', str(n) * 3000)); block()",
    "thread_reads_proc": "beside(lambda n: open('/proc/meminfo').read()); block()",
    "child_logs": "subprocess.Popen('while sleep .3; do date +%N; done', shell=True); block()",
    "asleep": "beside(lambda n: log.write(bytes(9999))); time.sleep(999)",
    "says_waiting": "forever(lambda n: print(f'waiting for the file ({n}/900)'))",
    "repeats_itself": "forever(lambda n: print(time.strftime('%X'), f'no file after {n} s'))",
    "polls_a_file": "forever(lambda n: print('waiting', len(open(os.__file__).read(99))))",
    "logs_its_wait": "forever(lambda n: log.write(b'12:00:01 INFO no file yet'))",
}
WORKING = {
    "reads_slowly": "forever(lambda n: os.pread(data.fileno(), 100, 0))",
    "saves_slowly": "forever(lambda n: log.write(bytes(1000)))",
    "counts_batches": "forever(lambda n: print(f'eval batch {n}'))",
    "counts_beside_chatter": "beside(lambda n: print('alive'), 1); forever(lambda n: print(n))",
    "thread_saves": "beside(lambda n: log.write(bytes(9999))); block()",
    "thread_loads": "beside(lambda n: os.pread(data.fileno(), 4096, 0)); block()",
    "awaits_a_child": "os.system('while sleep .2; do echo shard $((n+=1)); done')",
    "child_computes": "subprocess.Popen('while :; do :; done', shell=True); "
    "forever(lambda n: print('waiting for the compiler'))",
}


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """For each, in how many of four windows it was found busy, once it had started."""
    watched = {}
    for name, code in (STUCK | WORKING).items():
        folder = tmp_path_factory.mktemp(name)
        with open(folder / "log", "wb") as log:
            command = [sys.executable, "-uS", "-c", PRELUDE + code]
            process = subprocess.Popen(command, stdout=log, cwd=folder, start_new_session=True)
        watched[name] = process, Activity(folder / "log"), folder
    try:
        while not all((folder / "own.log").exists() for *_, folder in watched.values()):
            time.sleep(0.05)
        found = {name: [] for name in watched}
        for _ in range(6):
            for name, (process, activity, _) in watched.items():
                found[name].append(activity.busy(process.pid))
            time.sleep(0.76)
        return {name: sum(windows[2:]) for name, windows in found.items()}
    finally:
        for process, *_ in watched.values():
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.mark.slow
@pytest.mark.parametrize("name", STUCK)
def test_talk_is_not_work(busy, name):
    assert busy[name] <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKING)
def test_slow_work_is_work(busy, name):
    assert busy[name] >= 2
