"""Quantizing to a file, and adapters, from Python."""

import asyncio

import pytest

import hanzo_engine
from hanzo_engine import AsyncRunner, InvalidRequestError, ModelLoadError, Runner, Which
from support import MODEL, TEXT, write_lora

GREEDY = {"temperature": 0, "max_tokens": 8}


def test_a_written_model_is_measured_against_another(runner, tmp_path):
    (tmp_path / "topology.toml").write_text(hanzo_engine.propose_topology(MODEL, 110 << 20))
    hanzo_engine.quantize(MODEL, tmp_path / "small.uqff", topology=tmp_path / "topology.toml", calibration_file=TEXT)
    with Runner(Which.Plain(model_id=str(tmp_path), from_uqff="small.uqff")) as small:
        result = small.perplexity(TEXT.read_text(), base=runner, chunk_tokens=64, max_chunks=2)
    assert result.tokens == 62 and 0 < result.divergence.kl_divergence < 0.2
    assert (
        result.divergence.base_perplexity
        == runner.perplexity(TEXT.read_text(), chunk_tokens=64, max_chunks=2).perplexity
    )
    with pytest.raises(InvalidRequestError, match=r"\.uqff or \.gguf"):
        hanzo_engine.quantize(MODEL, tmp_path / "small.bin")


def test_adapters_are_chosen_by_name_or_by_a_gate(runner, tmp_path):
    with Runner(MODEL, in_situ_quant=8, adapters={"sums": write_lora(tmp_path / "sums", 1)}) as adapted:
        assert adapted.chat("Add 2 and 9.", **GREEDY) == runner.chat("Add 2 and 9.", **GREEDY)
        chosen = adapted.chat("Add 2 and 9.", adapters=["sums"], **GREEDY)
        assert chosen != runner.chat("Add 2 and 9.", **GREEDY)
        examples = [
            ("Add 12 and 7.", "sums"),
            ("Divide 90 by 6.", 1),
            ("Tell me about cats.", 0),
            ("Why do birds sing?", 0),
        ]
        adapted.train_gate(examples, save_to=tmp_path / "gate.json")
        assert adapted.route("Add 2 and 9.") == "sums" and adapted.chat("Add 2 and 9.", **GREEDY) == chosen
        assert (tmp_path / "gate.json").exists()


def test_adapters_come_and_go_in_asyncio(tmp_path):
    async def main():
        async with AsyncRunner(MODEL, merge_lora=write_lora(tmp_path / "first", 1)) as runner:
            await runner.load_adapter("second", write_lora(tmp_path / "second", 2))
            with pytest.raises(ModelLoadError):
                await runner.load_adapter("third", tmp_path)
            assert runner.list_adapters() == ["second"]
            runner.unload_adapter("second")
            with pytest.raises(InvalidRequestError, match="not loaded"):
                await runner.chat("Hello", adapters=["second"])

    asyncio.run(main())
