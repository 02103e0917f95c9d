import contextlib
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from hanzo_engine import InvalidRequestError, Runner
from support import (
    COMPLETIONS,
    MODEL,
    PROGRAM,
    TESTS,
    Server,
    assert_error,
    eventually,
    free_ports,
    program,
    run,
    write_tiny,
)

TEXT = "The tide comes in twice a day, because the Moon pulls the sea towards itself as the Earth turns."
needs_mpi = pytest.mark.skipif("mpi" not in os.environ.get("FEATURES", ""), reason="it needs the mpi feature")


def ring_files(folder, size):
    master, *ports = free_ports(size + 1)
    for rank in range(size):
        config = {"master_ip": "127.0.0.1", "master_port": master, "port": ports[rank], "rank": rank}
        config |= {"right_port": ports[(rank + 1) % size], "world_size": size}
        (path := folder / f"rank{rank}.json").write_text(json.dumps(config))
        yield str(path)


@contextlib.contextmanager
def followers(files, arguments):
    def start(file):
        variables = os.environ | {"RING_CONFIG": file}
        return subprocess.Popen([PROGRAM, "serve", *arguments], env=variables, stderr=subprocess.PIPE, text=True)

    processes = [start(file) for file in files]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


@contextlib.contextmanager
def ring(folder, size, *arguments):
    first, *others = ring_files(folder, size)
    with (
        followers(others, arguments) as processes,
        Server("serve", "--port=0", *arguments, RING_CONFIG=first) as server,
    ):
        server.failure = None
        yield server, [process.pid for process in processes]
        server.process.terminate()
        assert server.process.wait(60) == 0
        if not server.failure:
            assert [process.wait(60) for process in processes] == [0] * (size - 1)


@contextlib.contextmanager
def mpi(_, size, *arguments):
    flags = "--allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader --mca oob_tcp_if_include lo"
    with Server(
        "serve", "--port=0", *arguments, launcher=[program("mpirun"), *flags.split(), "-n", str(size)]
    ) as server:
        pid, server.failure = server.process.pid, None
        ranks = [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
        ranks.sort(key=lambda rank: b"OMPI_COMM_WORLD_RANK=0\0" not in Path(f"/proc/{rank}/environ").read_bytes())
        try:
            yield server, ranks[1:]
            os.kill(ranks[0], signal.SIGTERM)
            assert (server.process.wait(60) == 0) == (not server.failure)
        finally:
            server.process.terminate()
            server.process.wait(60)


LAUNCHERS = pytest.mark.parametrize("launch", [ring, pytest.param(mpi, marks=needs_mpi)])


def write_decoder(folder, name):
    shutil.copy(TESTS / "expected/stored/mistral.rs/tokenizer.json", folder)
    return write_tiny(folder, f"models/{name}")


def logprobs(server, prompt):
    answer = server.send(COMPLETIONS, {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0})
    return answer.json["choices"][0]["logprobs"]["token_logprobs"][1:]


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    """Real weights, a mixture and a hybrid, each with one process's logprobs."""
    found = []
    for model in [MODEL, *(write_decoder(tmp_path_factory.mktemp(name), name) for name in ["qwen3_moe", "qwen3_next"])]:
        with Server("serve", model, "--port=0", "--dtype=f32") as server:
            found.append((model, logprobs(server, TEXT)))
    return found


@LAUNCHERS
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_give_one_process_s_logprobs(launch, size, references, tmp_path):
    for model, expected in references:
        with launch(tmp_path, size, model, "--dtype=f32", "--threads=1") as (server, _):
            assert f"rank 0 of {size}" in server.log.read_text()
            assert np.allclose(logprobs(server, TEXT), expected, rtol=0, atol=1e-3), model


@LAUNCHERS
def test_ranks_serve_quantized_requests_together_and_report_one_that_is_silent(launch, tmp_path):
    with launch(tmp_path, 3, MODEL, "--isq=4", "--threads=1") as (server, others):
        questions = [f"Name {count} seas." for count in range(2, 7)]
        with ThreadPoolExecutor(len(questions)) as pool:
            together = [answer.json["choices"] for answer in pool.map(server.chat, questions)]
            assert together == [server.chat(question).json["choices"] for question in questions]
            assert_error(server.send("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": MODEL}), 400, "merged")
            running = pool.submit(server.chat, max_tokens=4000, ignore_eos=True)
            eventually(lambda: server.metric("requests_running"))
            os.kill(others[-1], signal.SIGSTOP)
            try:
                server.failure = "has been silent"
                assert_error(running.result(10), 503, server.failure)
                assert_error(server.send("/health"), 503, server.failure)
                assert_error(server.chat(), 503, server.failure)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(others[-1], signal.SIGCONT)


def test_an_idle_ring_reports_a_rank_that_dies(tmp_path):
    with ring(tmp_path, 2, MODEL, "--isq=8", "--threads=1") as (server, others):
        assert server.send("/health").status == 200
        os.kill(others[0], signal.SIGKILL)
        server.failure = "rank 1 has gone"
        eventually(lambda: server.send("/health").status == 503, 10)
        assert_error(server.chat(), 503, server.failure)


def test_python_leads_a_ring_or_local_ranks(tmp_path, runner):
    first, other = ring_files(tmp_path, 2)
    with followers([other], [MODEL, "--isq=8", "--threads=1"]) as (follower,):
        with Runner(MODEL, in_situ_quant=8, threads=1, ring_config=first) as leader:
            over_tcp = leader.score(TEXT).total
        assert follower.wait(60) == 0
    with Runner(MODEL, in_situ_quant=8, local_world_size=2) as local:
        assert local.score(TEXT).total == over_tcp != runner.score(TEXT).total
    with Runner(MODEL, in_situ_quant=8, local_world_size=2, split="layers") as local:
        assert local.score(TEXT).total == runner.score(TEXT).total
    with pytest.raises(InvalidRequestError, match="it needs `ring_config`"):
        Runner(MODEL, split="layers")


def test_the_environment_divides_a_command_s_model():
    def complete(**variables):
        return run("complete", MODEL, "-p", "The tide", "--max-tokens=4", **variables)

    assert "rank 0 of 2 with a part" in complete(HANZO_ENGINE_LOCAL_WORLD_SIZE="2").stderr
    assert "with layers 15 to 29" in complete(HANZO_ENGINE_LOCAL_WORLD_SIZE="2", HANZO_ENGINE_NO_NCCL="1").stderr
    assert "must be a number" in complete(HANZO_ENGINE_LOCAL_WORLD_SIZE="two").stderr
    assert "cannot read absent.json" in complete(RING_CONFIG="absent.json").stderr
    alone = complete(PMI_SIZE="4", HANZO_ENGINE_NO_MPI="1")
    assert alone.returncode == 0 and alone.stdout and "rank 0" not in alone.stderr
