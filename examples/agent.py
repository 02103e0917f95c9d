"""An agent that looks at the files of this folder. The engine runs its tools until it has an answer.

python examples/agent.py "How many lines does README.md have?"
"""

import os
import sys
from pathlib import Path

from hanzo_engine import Runner, Toolbox, ToolCall


def count_lines(name: str) -> str:
    """Counts the lines of a file."""
    if name not in os.listdir():
        raise FileNotFoundError(f"there is no file {name} in this folder")
    return f"{name} has {len(Path(name).read_bytes().splitlines())} lines."


def show(call: ToolCall) -> bool:
    print(f"-> {call.name}({call.arguments_json})")
    return True


def main() -> None:
    question = " ".join(sys.argv[1:]) or "How many lines does README.md have?"
    with Runner("HuggingFaceTB/SmolLM2-1.7B-Instruct", in_situ_quant=8) as runner:
        toolbox = Toolbox([count_lines], approve=show, max_rounds=3)
        print(runner.chat(question, toolbox=toolbox, temperature=0, max_tokens=300))


if __name__ == "__main__":
    main()
