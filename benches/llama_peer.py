"""Times llama.cpp as llama-bench does: calls to llama_decode with its default settings, and no sampling.

Prints JSON. It runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import ctypes
import json
import re
import time
from pathlib import Path

import llama_cpp

IGNORE_LOG = llama_cpp.llama_log_callback(lambda _level, _text, _data: None)


def silence() -> None:
    llama_cpp.llama_log_set(IGNORE_LOG, ctypes.c_void_p())


class Peer:
    def __init__(self, path: Path, threads: int, context_length: int) -> None:
        silence()
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = context_length
        options.n_threads = options.n_threads_batch = threads
        self.batch_size = options.n_batch
        self.context = llama_cpp.llama_init_from_model(model, options)
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)

    def evaluate(self, count: int, batch_size: int) -> float:
        """Adds `count` tokens to the context, and returns the seconds that it took."""
        tokens = [(at + 1) * 7919 % self.vocab_size for at in range(count)]
        started = time.perf_counter()
        for first in range(0, count, batch_size):
            batch = tokens[first : first + batch_size]
            array = (llama_cpp.llama_token * len(batch))(*batch)
            if llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(array, len(batch))) != 0:
                raise SystemExit("llama_decode failed")
            llama_cpp.llama_synchronize(self.context)
        return time.perf_counter() - started


def peak_memory() -> int | None:
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    for name in ["threads", "prefill", "decode", "depth"]:
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()

    peer = Peer(args.model, args.threads, max(args.prefill, args.depth + args.decode))
    peer.evaluate(8, peer.batch_size)
    peer.evaluate(1, 1)
    peer.clear()
    prefill = args.prefill / peer.evaluate(args.prefill, peer.batch_size)
    if args.depth != args.prefill:
        peer.clear()
        peer.evaluate(args.depth, peer.batch_size)
    decode = args.decode / peer.evaluate(args.decode, 1)
    print(json.dumps({"prefill": prefill, "decode": decode, "peak_memory": peak_memory()}))


if __name__ == "__main__":
    main()
