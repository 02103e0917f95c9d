"""Times llama.cpp as llama-bench does: calls to llama_decode with its default settings, and no sampling.

Prints JSON. It runs in a process of its own, so that its peak memory is its own.
"""

import ctypes
import json
import re
import time
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from peer import arguments
from server import tokens_for

IGNORE_LOG = llama_cpp.llama_log_callback(lambda _level, _text, _data: None)


def silence() -> None:
    llama_cpp.llama_log_set(IGNORE_LOG, ctypes.c_void_p())


class Peer:
    def __init__(
        self, path: Path, threads: int, cache_type: int = llama_cpp.GGML_TYPE_F16, repacks: bool = True
    ) -> None:
        silence()
        llama_cpp.llama_backend_init()
        options = llama_cpp.llama_model_default_params()
        options.use_extra_bufts = repacks
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), options)
        if not self.model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        self.vocab = llama_cpp.llama_model_get_vocab(self.model)
        self.threads, self.context = threads, None
        self.cache_type = cache_type

    def start(self, length: int, streams: int = 1, embeds: bool = False) -> None:
        """Makes an empty context with room for so many tokens in each stream."""
        if self.context:
            llama_cpp.llama_free(self.context)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.embeddings = length * streams, streams, embeds
        options.n_threads = options.n_threads_batch = self.threads
        options.type_k = options.type_v = self.cache_type
        self.batch_size, self.context = options.n_batch, llama_cpp.llama_init_from_model(self.model, options)

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)

    def run(self, entries: list[tuple[int, int, int, bool]]) -> float:
        """Each entry is a token, its position, its stream and whether its logits are wanted. Returns the seconds."""
        batch = llama_cpp.llama_batch_init(len(entries), 0, 1)
        batch.n_tokens = len(entries)
        for at, entry in enumerate(entries):
            batch.token[at], batch.pos[at], batch.seq_id[at][0], batch.logits[at] = entry
            batch.n_seq_id[at] = 1
        started = time.perf_counter()
        if llama_cpp.llama_decode(self.context, batch) != 0:
            raise SystemExit("llama_decode failed")
        llama_cpp.llama_synchronize(self.context)
        seconds = time.perf_counter() - started
        llama_cpp.llama_batch_free(batch)
        return seconds

    def prefill(self, count: int) -> float:
        entries = [(token, at, 0, at == count - 1) for at, token in enumerate(tokens_for(0, count))]
        return count / sum(self.run(entries[at : at + self.batch_size]) for at in range(0, count, self.batch_size))

    def decode(self, depth: int, count: int, streams: int) -> float:
        steps = enumerate(tokens_for(1, count), depth)
        seconds = sum(self.run([(token + n, at, n, True) for n in range(streams)]) for at, token in steps)
        return count * streams / seconds

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        self.start(len(tokens))
        self.run([(token, at, 0, True) for at, token in enumerate(tokens)])
        shape = len(tokens), llama_cpp.llama_vocab_n_tokens(self.vocab)
        return np.array(np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), shape), np.float32)


def peak_memory() -> int | None:
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None


def main() -> None:
    args, started = arguments("--no-repack"), time.perf_counter()
    peer = Peer(args.model, args.threads, repacks=not args.no_repack)
    peer.start(args.prefill + (args.decode if args.depth else 0))
    peer.prefill(1)
    launch = time.perf_counter() - started
    peer.decode(1, 1, 1)
    peer.clear()
    rates = [peer.prefill(args.prefill)]
    for streams in args.concurrency:
        if not args.depth:
            peer.start(args.decode + 1, streams)
            peer.decode(0, 1, streams)
        rates.append(peer.decode(args.depth or 1, args.decode, streams))
    print(json.dumps({"rates": rates, "peak_memory": peak_memory(), "launch_seconds": launch}))


if __name__ == "__main__":
    main()
