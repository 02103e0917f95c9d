"""Times each family of models beside llama.cpp, on random Q4_K weights at the shapes in real_shapes/."""

import argparse
import importlib
import pkgutil
import time
from functools import partial
from pathlib import Path
from statistics import median

import engines
import real_shapes
import shapes
from alternate import ratios, spread
from compare import LLAMA_CPP, OURS, Engines, alternating, rates_of
from engines import Run, Work
from llama_peer import Peer
from server import Server, tokens_for
from tables import header, row

EMBEDDED_TEXTS = 8


def all_models() -> dict[str, shapes.RandomModel]:
    models: dict[str, shapes.RandomModel] = {}
    for module in pkgutil.iter_modules(real_shapes.__path__):
        models |= importlib.import_module(f"real_shapes.{module.name}").MODELS
    return models


def our_embedding_rate(engine: Path, work: Work) -> Run:
    with Server(engine, work.model, f"--threads={work.threads}") as served:
        served.embed([tokens_for(EMBEDDED_TEXTS, work.prefill)])
        started = time.perf_counter()
        served.embed([tokens_for(text, work.prefill) for text in range(EMBEDDED_TEXTS)])
        return Run([EMBEDDED_TEXTS * work.prefill / (time.perf_counter() - started)])


def llama_cpp_embedding_rate(work: Work) -> Run:
    peer = Peer(work.model, work.threads)
    peer.start(work.prefill, embeds=True)
    texts = [
        [(token, at, 0, True) for at, token in enumerate(tokens_for(text, work.prefill))]
        for text in range(EMBEDDED_TEXTS + 1)
    ]
    seconds = [peer.run(text) for text in texts]
    return Run([EMBEDDED_TEXTS * work.prefill / sum(seconds[1:])])


def engines_for(model: shapes.RandomModel, engine: Path) -> Engines:
    if model.embeds:
        return {LLAMA_CPP: llama_cpp_embedding_rate, OURS: partial(our_embedding_rate, engine)}
    return {
        LLAMA_CPP: partial(engines.python_peer, "llama_peer.py"),
        OURS: lambda work: engines.rates(engine, work.model, [], work),
    }


def main() -> None:
    models = all_models()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(models), help="the models to time")
    parser.add_argument("--engine", type=Path, required=True, help="the hanzo-engine binary")
    parser.add_argument("--work", type=Path, required=True, help="where the GGUF files are made")
    parser.add_argument("--threads", type=int, default=2, help="for both engines")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each engine")
    parser.add_argument("--keep", action="store_true", help="keep the files, which take over a gigabyte each")
    parser.add_argument("--check", action="store_true", help="only see that both engines run a hollow file")
    args = parser.parse_args()

    if not args.check:
        header("Model", "Prefill 512, tokens/s", f"Over {LLAMA_CPP}", "Decode, tokens/s", f"Over {LLAMA_CPP}")
    for name in args.names:
        model = models[name]
        path = args.work / f"{name}-{'hollow' if args.check else 'Q4_K'}.gguf"
        shapes.write(path, model, shapes.as_q4_k, {}, is_hollow=args.check)
        try:
            if args.check:
                alternating(engines_for(model, args.engine), Work(path, 1, 4, 1), 1)
                print(f"{name}: both engines run it, at {path.stat().st_size / 1e9:.2f} GB")
                continue
            runs = alternating(engines_for(model, args.engine), Work(path, args.threads, 512, 32), args.rounds)
        finally:
            if not args.keep:
                path.unlink()
        cells = []
        for rates in (rates_of(runs, index) for index in range(2)):
            cells += (
                [f"{median(rates[OURS]):.1f}", spread(ratios(rates[OURS], rates[LLAMA_CPP]))] if rates else ["", ""]
            )
        row(model.title, *cells)


if __name__ == "__main__":
    main()
