"""What tells TileLang how to compile, and changes no result. tir makes these choices itself."""

from typing import Any


class LayoutHint:
    """A layout for a shared tile or a fragment."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        pass


def layout_hint(*args: Any, **keywords: Any) -> LayoutHint:
    return LayoutHint()


def ignored(*args: Any, **keywords: Any) -> None:
    """A hint that has no effect."""
