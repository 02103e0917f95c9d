"""The arguments of a script that times a peer."""

import argparse
from pathlib import Path


def arguments(*own_switches: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    for switch in own_switches:
        parser.add_argument(switch, action="store_true")
    parser.add_argument("model", type=Path)
    for name in ["threads", "prefill", "decode"]:
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--depth", type=int, required=True, help="zero, or the prompt's length to decode after it")
    parser.add_argument("--concurrency", type=lambda text: [int(part) for part in text.split(",")], required=True)
    return parser.parse_args()
