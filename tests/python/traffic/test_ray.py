import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest

from hanzo_engine import InvalidRequestError
from support import EMBEDDER, MINILM, MODEL, eventually, free_ports, user


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the clouds' metadata services where it is, even with its reports off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache / "huggingface")))
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # This keeps it on loopback, on any system.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        import ray

        ray.init(address="local", num_cpus=3, include_dashboard=False, object_store_memory=1 << 27)
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        yield ray
        ray.shutdown()


def parent_of(pid):
    try:
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    except OSError:
        return 0


def descendants(words):
    """The processes that this one's Ray started, and whose command has these words."""
    for folder in Path("/proc").glob("[0-9]*"):
        ancestor = int(folder.name)
        while (ancestor := parent_of(ancestor)) not in (0, os.getpid()):
            pass
        try:
            if ancestor and words in (folder / "cmdline").read_text(errors="replace"):
                yield int(folder.name)
        except OSError:
            pass


def test_replicas_stream_and_outlive_one_that_is_killed(ray, runner):
    from ray import serve

    from hanzo_engine.ray import build_app

    with pytest.raises(InvalidRequestError, match="sets --port=1 itself"):
        build_app(MODEL, flags=["--port=1"])
    (port,) = free_ports(1)
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(build_app(MODEL, flags=["--isq=8", "--api-key=tide"], threads=1, min_replicas=2), route_prefix="/llm")
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/llm/v1", api_key="tide", max_retries=6, timeout=120)
    options = {"max_tokens": 12, "temperature": 0}
    expected = runner.chat("Name a sea.", **options)

    def ask(**more):
        return client.chat.completions.create(model="default", messages=user("Name a sea."), **options, **more)

    pieces = [chunk.choices[0].delta.content or "" for chunk in ask(stream=True)]
    assert "".join(pieces) == expected and len(pieces) > 3
    assert [model.id for model in client.models.list()] == [MODEL]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="ebb").models.list()
    with pytest.raises(openai.NotFoundError):
        client.post("/models/unload", body={"model": MODEL}, cast_to=object)

    engines = set(descendants(f"--model={MODEL}"))
    assert len(engines) == 2
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(ask) for _ in range(30)]
        answers[2].result()
        os.kill(parent_of(victim := min(engines)), signal.SIGKILL)
        assert {answer.result().choices[0].message.content for answer in answers} == {expected}
    eventually(lambda: victim not in (now := set(descendants(f"--model={MODEL}"))) and len(now) == 2)
    serve.shutdown()
    eventually(lambda: not list(descendants(f"--model={MODEL}")))


def test_a_job_loses_and_repeats_no_row_when_a_worker_is_killed(ray, runner):
    from hanzo_engine.ray import chat

    questions = [f"What follows {number}?" for number in range(48)]
    questions[7], questions[20] = None, "sea " * 9000
    options = {"max_tokens": 4, "temperature": 0}
    source = ray.data.from_items([{"id": id, "messages": text} for id, text in enumerate(questions)])
    job = chat(source, MODEL, options=options, load={"threads": 1, "in_situ_quant": 8}, workers=2, batch_size=4)
    with ThreadPoolExecutor(1) as pool:
        rows = pool.submit(job.take_all)
        victim = eventually(lambda: next(descendants("MapBatches(Worker)).submit"), None))
        time.sleep(0.1)
        os.kill(victim, signal.SIGKILL)
        rows = sorted(rows.result(), key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(48))
    assert "null" in rows.pop(7)["error"] and "shorten it" in rows.pop(19)["error"]
    assert [row["reply"] for row in rows] == runner.chat_batch([row["messages"] for row in rows], **options)
    assert {row["error"] for row in rows} == {None}


def test_a_job_embeds_as_sentence_transformers_does(ray):
    from hanzo_engine.ray import embed

    texts = [each["text"] for each in MINILM["embeddings"]]
    source = ray.data.from_items([{"id": id, "text": text} for id, text in enumerate(texts)], override_num_blocks=1)
    *rows, long = embed(source, EMBEDDER, load={"threads": 1}, workers=1).take_all()
    assert long["embedding"] is None and "reads at most 256" in long["error"]
    for row, expected in zip(rows, MINILM["embeddings"][:-1], strict=True):
        assert np.allclose(row["embedding"], expected["values"], atol=1e-4)
