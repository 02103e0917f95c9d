"""The types of the sampling options, which Rust's `SamplingParams` defines.

The values go to the engine as JSON, and are checked there. So a new option needs only its line in each class here,
and a test fails until it has both.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict


class SamplingOptions(TypedDict, total=False):
    """The sampling keywords. What is not given, or is None, comes from the model's generation config."""

    max_tokens: int | None
    """The default is 2,048. None lets the answer fill the context."""
    min_tokens: int | None
    """The answer does not end by itself, or at a stop, before it has this many tokens."""
    temperature: float | None
    """From 0 to 2. The fallback is 0.7."""
    top_p: float | None
    """The fallback is 0.9."""
    top_k: int | None
    """0 keeps all tokens. The fallback is 50."""
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    truncate_sequence: bool | None
    """Drops the start of a prompt that is too long, instead of raising."""
    thinking_budget_tokens: int | None
    """In a chat, the most tokens of reasoning. The reasoning is then closed, and the answer follows."""
    grammar: str | Mapping[str, Any] | None
    """GBNF, or a dict such as `{"type": "regex", "value": "[0-9]+"}`. Its other types are lark, gbnf, json_schema and
    llguidance."""
    adapters: Sequence[str] | None
    """The loaded adapters to use, in the place of the default. An empty list is the model with none."""


@dataclass(kw_only=True)
class SamplingFields:
    """The same options as the fields of a request class, with the names that mistral.rs gives them."""

    max_tokens: int | None = None
    """By default the context is the only limit."""
    min_tokens: int | None = None
    n_choices: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop_seqs: Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    grammar: str | None = None
    grammar_type: str | None = None
    """One of regex, lark, gbnf, json_schema and llguidance. Give it with `grammar`."""
    thinking_budget_tokens: int | None = None
    truncate_sequence: bool = False
    adapters: Sequence[str] | None = None
