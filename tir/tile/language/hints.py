"""What tells TileLang how to compile, and changes no result. tir makes these choices itself."""

import functools
from collections.abc import Callable
from typing import Any


class LayoutHint:
    """A layout for a shared tile or a fragment."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        pass

    def repeat(self, *args: Any, **keywords: Any) -> "LayoutHint":
        return self

    replicate = expand = reshape = condense_rep_var = repeat


def layout_hint(*args: Any, **keywords: Any) -> LayoutHint:
    return LayoutHint()


def accepting(function: Callable[..., Any], *hints: str) -> Callable[..., Any]:
    """`function`, which also takes these keywords and ignores them."""

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        return function(*args, **{name: value for name, value in keywords.items() if name not in hints})

    return call


def ignored(*args: Any, **keywords: Any) -> None:
    """A hint that has no effect."""
