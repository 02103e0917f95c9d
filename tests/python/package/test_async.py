"""The runner on asyncio."""

import asyncio
import inspect

import pytest

import hanzo_engine
from hanzo_engine import AsyncRunner, ChatCompletionRequest, Runner
from support import MODEL

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


async def until(runner, running):
    async def wait():
        while (await runner.stats()).running != running:
            await asyncio.sleep(0.01)

    await asyncio.wait_for(wait(), 20)


def test_it_has_the_same_methods():
    for name, method in inspect.getmembers(Runner, inspect.isfunction):
        if not name.startswith("_"):
            assert list(inspect.signature(getattr(AsyncRunner, name)).parameters) == list(
                inspect.signature(method).parameters
            )


def test_it_gives_the_same_answers_on_one_loop_after_another(runner):
    prompts, options = [f"Tell me about {n}" for n in range(5)], {"seed": 3, "max_tokens": 6}
    model, expected = AsyncRunner(MODEL, in_situ_quant=8), runner.chat_batch(prompts, **options)

    async def main():
        assert await asyncio.gather(*(model.chat(prompt, **options) for prompt in prompts)) == expected
        assert await model.chat_batch(prompts, **options) == expected
        assert "".join([piece async for piece in model.chat_stream(prompts[0], **options)]) == expected[0]
        chunks = await model.send_chat_completion_request(ChatCompletionRequest(prompts[0], stream=True, **options))
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]) == expected[0]
        assert await model.complete_batch(prompts, **options) == runner.complete_batch(prompts, **options)
        assert await model.score("one two three") == runner.score("one two three")
        assert await model.detokenize(await model.tokenize("é")) == "é"
        with pytest.raises(hanzo_engine.InvalidRequestError, match="input 1"):
            await model.complete_batch(["a", ""], **ENDLESS)
        await until(model, 0)

    asyncio.run(main())
    asyncio.run(main())


def test_cancelling_a_task_or_leaving_a_loop_frees_the_sequence():
    async def main():
        async with AsyncRunner(MODEL, speculative="off") as model:
            tasks = [asyncio.create_task(model.complete(prompt, **ENDLESS)) for prompt in ["a", [7] * 8000]]
            await until(model, 2)
            for task in tasks:
                task.cancel()
            await until(model, 0)
            async for _ in model.complete_stream("a", **ENDLESS):
                break
            await until(model, 0)
            assert (await model.stats()).computed_tokens < 3000
            orphan = asyncio.create_task(model.complete("a", **ENDLESS))
            await until(model, 1)
        with pytest.raises(hanzo_engine.ClosedError):
            await orphan

    asyncio.run(main())


def test_a_cancelled_waiter_does_not_stop_the_load_and_a_failure_reaches_every_caller():
    async def main():
        model = AsyncRunner(MODEL, in_situ_quant=4)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(model.ready(), 0.001)
        assert await model.max_sequence_length() == 8192
        missing = AsyncRunner("/no/such/folder")
        errors = await asyncio.gather(missing.chat("a"), missing.tokenize("a"), return_exceptions=True)
        assert all(isinstance(error, hanzo_engine.ModelNotFoundError) for error in errors)

    asyncio.run(main())
