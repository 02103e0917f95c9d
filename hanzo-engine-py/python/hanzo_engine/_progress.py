"""Progress bars, for terminals and notebooks."""

import sys
import warnings
from typing import Any


def progress_bar(wanted: bool | None, **options: Any) -> Any:
    """A tqdm bar. If `wanted` is None, it shows only where a person can see it."""
    if wanted is None:
        wanted = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    with warnings.catch_warnings():
        # Without ipywidgets tqdm warns, and draws a plain bar that works well enough.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm
    return tqdm(disable=not wanted, **options)
