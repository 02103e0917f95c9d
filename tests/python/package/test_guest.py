"""The package as a guest in its interpreter: threads, signals, forks, streams and old processors."""

import http.server
import itertools
import json
import os
import platform
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import nbclient
import nbformat
import pytest

from hanzo_engine import ClosedError, Runner
from support import MODEL, TESTS, eventually, program, resident_mib

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}
PRELUDE = f"import os, sys, time\nfrom hanzo_engine import *\nMODEL = {MODEL!r}\n"


def python(code, *emulator, **variables):
    command = [*emulator, sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ | variables
    )


def output_of(child, seconds=120):
    try:
        stdout, stderr = child.communicate(timeout=seconds)
    finally:
        child.kill()
    assert child.returncode == 0, stderr
    return stdout, stderr


def interrupt(child):
    """Sends SIGINT, and returns how long the child took to say that it had been interrupted."""
    sent = time.monotonic()
    child.send_signal(signal.SIGINT)
    assert child.stdout.readline() == "interrupted\n"
    return time.monotonic() - sent


def test_other_threads_keep_running():
    ticks, done = [], threading.Event()

    def tick():
        while not done.wait(0.01):
            ticks.append(time.monotonic())

    threading.Thread(target=tick, daemon=True).start()
    runner = Runner(MODEL, in_situ_quant=4)
    runner.complete([7] * 1500, max_tokens=50)
    list(runner.complete_stream([8] * 1500, max_tokens=50))
    done.set()
    assert max(later - earlier for earlier, later in itertools.pairwise(ticks)) < 0.3


def test_threads_are_batched_together_and_get_their_own_answers(runner):
    def answer(n):
        return runner.chat(f"Tell me about {n}", seed=n, max_tokens=60, ignore_eos=True)

    alone = [answer(n) for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        together = pool.map(answer, range(6))
        eventually(lambda: runner.stats().running == 6, 20)
        assert list(together) == alone


def test_leaving_a_loop_frees_the_sequence(runner):
    for _ in runner.complete_stream("a", **ENDLESS):
        assert runner.stats().running == 1
        break
    eventually(lambda: runner.stats().running == 0, 5)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_close_frees_the_memory_and_ends_what_is_running():
    with ThreadPoolExecutor() as pool:
        with Runner(MODEL) as runner:
            stream, call = runner.complete_stream("a", **ENDLESS), pool.submit(runner.complete, "b", **ENDLESS)
            eventually(lambda: runner.stats().running == 2)
            loaded = resident_mib()
        assert resident_mib() < loaded - 240
        for late in [call.result, lambda: list(stream), lambda: runner.chat("a")]:
            with pytest.raises(ClosedError):
                late()


@pytest.mark.parametrize(
    "slow",
    [
        "runner.complete([7] * 8000)",
        "runner.complete_batch([[7] * 8000] * 99)",
        "Runner(MODEL, in_situ_quant='Q4_1', threads=1)",
    ],
)
def test_ctrl_c_interrupts_and_the_next_call_works(slow):
    child = python(
        f"""
        runner = Runner(MODEL)
        try:
            print("started")
            {slow}
        except KeyboardInterrupt:
            print("interrupted")
        print(runner.complete("one, two,", temperature=0, max_tokens=1), runner.stats().computed_tokens < 3000)
        """
    )
    assert child.stdout.readline() == "started\n"
    time.sleep(0.4)
    assert interrupt(child) < 0.5
    assert output_of(child)[0] == " three True\n"


class StallingHub(http.server.BaseHTTPRequestHandler):
    """Sends half of a config, and then waits for the client to hang up."""

    def do_HEAD(self):
        self.send_response(200)
        for name, value in [("X-Repo-Commit", "a" * 40), ("ETag", '"x"'), ("Content-Length", "2000000")]:
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        if self.path.startswith("/api/"):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"id": "acme/slow", "sha": "a" * 40, "siblings": [{"rfilename": "config.json"}]}).encode()
            )
            return
        self.do_HEAD()
        self.wfile.write(bytes(1_000_000))
        self.server.stalled.set()
        self.rfile.read(1)
        self.server.hung_up.set()


def test_ctrl_c_stops_a_download_that_shows_its_progress(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StallingHub) as hub:
        hub.stalled, hub.hung_up = threading.Event(), threading.Event()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        code = """
            try:
                Runner("acme/slow", progress=True)
            except KeyboardInterrupt:
                print("interrupted")
            time.sleep(60)
            """
        child = python(
            code, HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HUB_CACHE=str(tmp_path), NO_PROXY="127.0.0.1"
        )
        assert hub.stalled.wait(60)
        time.sleep(0.5)
        assert interrupt(child) < 0.5
        assert hub.hung_up.wait(10) and child.poll() is None
        child.kill()
        assert "config.json:  50%" in child.communicate()[1]
        hub.shutdown()


def test_a_forked_child_raises_or_works_and_never_hangs():
    code = """
        import asyncio
        runner = Runner(MODEL)
        stream = runner.complete_stream("a", max_tokens=200, ignore_eos=True)
        asyncio.run(AsyncRunner(MODEL).complete("a", max_tokens=1))
        if os.fork() == 0:
            for call in [lambda: runner.chat("a"), lambda: list(stream)]:
                try:
                    call()
                except ClosedError as error:
                    print("fork" in str(error))
            print(asyncio.run(AsyncRunner(MODEL).complete("one, two,", temperature=0, max_tokens=1)))
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), len(list(stream)) > 100)
        """
    assert output_of(python(code))[0] == "True\nTrue\n three\n7 True\n"


def test_nothing_is_written_and_no_descriptor_is_redirected():
    code = """
        import io
        before = [os.fstat(descriptor).st_ino for descriptor in (1, 2)]
        sys.stdout = io.StringIO()
        runner = Runner(MODEL)
        runner.chat_batch(["a", "b"], max_tokens=2, grammar={"type": "regex", "value": "[a-z]+"})
        assert sys.stdout.getvalue() == "" and before == [os.fstat(descriptor).st_ino for descriptor in (1, 2)]
        """
    assert output_of(python(code)) == ("", "")


def test_the_interpreter_exits_cleanly_in_the_middle_of_everything():
    code = """
        import asyncio, threading
        runner, endless = Runner(MODEL), {"max_tokens": 8000, "ignore_eos": True}
        stream = runner.complete_stream("a", **endless)
        threading.Thread(target=lambda: runner.complete("b", **endless), daemon=True).start()
        threading.Thread(target=lambda: asyncio.run(AsyncRunner(MODEL).complete("c", **endless)), daemon=True).start()
        for _ in range(60):
            next(stream)
        loading = AsyncRunner(MODEL, in_situ_quant=4)
        """
    assert output_of(python(code), 30) == ("", "")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates an older x86-64")
def test_kernels_suit_the_processor():
    code = """
        import logging
        logging.basicConfig(level="INFO")
        print(Runner(MODEL).complete("one, two,", temperature=0, max_tokens=1))
        """
    stdout, log = output_of(python(code, program("qemu-x86_64"), "-cpu", "Nehalem"), 600)
    assert stdout == " three\n" and "portable kernels" in log
    with open("/proc/cpuinfo") as info:
        assert ("avx" in output_of(python(code))[1]) == (" avx2 " in info.read())


def test_the_cookbook_runs():
    source = (TESTS.parent / "examples/cookbook.ipynb").read_text(encoding="utf-8")
    notebook = nbformat.reads(source.replace("HuggingFaceTB/SmolLM2-1.7B-Instruct", MODEL), 4)
    nbclient.NotebookClient(notebook, timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert {"text/markdown", "image/png"} <= {kind for output in outputs for kind in output.get("data", {})}
    assert any("100%" in output.get("text", "") for output in outputs)
