"""Times mistral.rs through its wheel, by its own clock, and prints JSON. The wheel takes one request at a time."""

import json
import os
from typing import Any

from peer import arguments


def main() -> None:
    args = arguments()
    os.environ["RAYON_NUM_THREADS"] = str(args.threads)
    # It logs to the standard output.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from mistralrs import CompletionRequest, Runner, Which

    which = Which.GGUF(quantized_model_id=str(args.model.parent), quantized_filename=args.model.name)
    runner = Runner(which, prefix_cache_n=0)

    def usage(prompt: int, tokens: int) -> Any:
        request = CompletionRequest(" the" * prompt, "default", max_tokens=tokens, temperature=0, ignore_eos=True)
        return runner.send_completion_request(request).usage

    usage(8, 2)
    prefill = usage(args.prefill, args.decode + 1 if args.depth else 1)
    decode = prefill if args.depth else usage(1, args.decode + 1)
    rates = [prefill.avg_prompt_tok_per_sec, args.decode / decode.total_completion_time_sec]
    with results:
        json.dump({"rates": rates}, results)


if __name__ == "__main__":
    main()
