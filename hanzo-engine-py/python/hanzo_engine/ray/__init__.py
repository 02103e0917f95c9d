"""Spreads traffic over a Ray cluster, with a whole model in each replica. It needs `hanzo-engine[ray]`."""

try:
    from ._data import chat, complete, embed
    from ._serve import build_app
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; hanzo_engine.ray needs the package's `ray` extra", name=error.name) from error

__all__ = ["build_app", "chat", "complete", "embed"]
