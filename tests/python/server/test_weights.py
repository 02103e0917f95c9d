"""Quantizing to a file, and adapters, from the command line and through the server."""

import json
import resource
import signal
import subprocess
import time

import pytest

from support import MODEL, PROGRAM, TESTS, TEXT, Server, assert_error, assert_fits_specification, run, write_lora


def said(server, **fields):
    return server.chat(**fields).json["choices"][0]["message"]["content"]


@pytest.mark.parametrize(("command", "name"), [("quantize", "model.uqff"), ("convert", "model.gguf")])
def test_a_written_model_answers_as_its_source_does(server, tmp_path, command, name):
    assert "Wrote" in run(command, "-m", MODEL, "--isq=Q8_0", "-o", tmp_path / name).stderr
    with Server("serve", tmp_path / name, "--port=0", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path)) as written:
        assert said(written, max_tokens=40) == said(server, max_tokens=40)


@pytest.mark.parametrize("name", ["model.uqff", "model.gguf"])
def test_a_full_disk_leaves_the_old_file(tmp_path, name):
    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    (tmp_path / name).write_text("old")
    command = [PROGRAM, "quantize", TESTS / "expected/stored/version-1-from-gguf.uqff" if "uqff" in name else MODEL]
    done = subprocess.run([*command, "-o", tmp_path / name], preexec_fn=fill_the_disk, capture_output=True, text=True)
    assert done.returncode == 1 and name in done.stderr and "File too large" in done.stderr, done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_write_leaves_nothing(tmp_path, interruption):
    command = [PROGRAM, "quantize", MODEL, "--isq=Q4K", "--threads=1", "-o", tmp_path / "model.uqff"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(path.is_file() for path in tmp_path.rglob("*")):
            time.sleep(0.01)
        process.send_signal(interruption)
        assert "interrupted" in process.communicate()[1]
    assert process.returncode == 1 and not list(tmp_path.iterdir())


def test_a_proposed_topology_costs_more_than_eight_bits(tmp_path):
    (tmp_path / "topology.toml").write_text(run("tune", MODEL, "--memory=100MiB").stdout)
    common = ["perplexity", MODEL, "--base", MODEL, "--text", TEXT, "--chunk-tokens=64", "--chunks=2", "--json"]
    small, large = (
        json.loads(run(*common, flag).stdout) for flag in [f"--topology={tmp_path}/topology.toml", "--isq=8"]
    )
    assert small["tokens"] == 62
    assert 0 < large["divergence"]["kl_divergence"] < 0.02 < small["divergence"]["kl_divergence"] < 0.5


def test_requests_choose_adapters_that_come_and_go(server, tmp_path):
    first, second = write_lora(tmp_path / "first", 1), write_lora(tmp_path / "second", 2)
    with Server.of_model("--isq=8", "--lora", first) as adapted:
        loaded = adapted.send("/v1/load_lora_adapter", {"lora_name": "second", "lora_path": str(second)})
        assert loaded.json["parent"] == MODEL
        assert_fits_specification(adapted, "/v1/load_lora_adapter", loaded.json)
        assert [model.id for model in adapted.client.models.list()] == [MODEL, "lora", "second"]
        assert said(adapted, adapters=[]) == said(server)
        assert said(adapted) == said(adapted, model="lora")
        assert said(adapted, model="second") == said(adapted, adapters=["second"])
        assert len({said(adapted), said(adapted, model="second"), said(server)}) == 3

        unloaded = adapted.send("/v1/unload_lora_adapter", {"lora_name": "second"})
        assert unloaded.json["deleted"]
        assert_fits_specification(adapted, "/v1/unload_lora_adapter", unloaded.json)
        assert_error(adapted.chat(adapters=["second"]), 400, "`second` is not loaded", "adapters")
        wrong = {"lora_name": "wrong", "lora_path": str(TESTS / "expected/stored/lora.gguf")}
        assert_error(adapted.send("/v1/load_lora_adapter", wrong), 400, "another model")
        assert adapted.chat().status == 200


def test_a_trained_gate_is_served_from_a_config(tmp_path):
    (tmp_path / "examples.csv").write_text(
        "prompt,expert\nWhat is 12 + 7?,sums\nDivide 90 by 6.,sums\nMultiply 31 by 4.,sums\n"
        "Tell me about cats.,base\nDescribe a quiet forest.,base\nWhy do birds sing?,base\n"
    )
    adapter = f"sums={write_lora(tmp_path / 'sums', 1)}"
    done = run(
        "train-gate", MODEL, "--adapter", adapter, "--examples", tmp_path / "examples.csv", "-o", tmp_path / "gate.json"
    )
    assert "chooses among sums, base" in done.stderr
    (tmp_path / "config.toml").write_text(
        f'[model]\nmodel_id = "{MODEL}"\ngate = "gate.json"\nadapters = {{ sums = "sums" }}\n[server]\nport = 0\n'
    )
    with Server("from-config", "-f", tmp_path / "config.toml") as server:
        for text, right, wrong in [
            ("Subtract 15 from 48.", "sums", "base"),
            ("Describe a sleepy dog.", "base", "sums"),
        ]:
            assert (
                said(server, text=text)
                == said(server, text=text, adapters=[right])
                != said(server, text=text, adapters=[wrong])
            )
