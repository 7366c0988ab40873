"""The argument records of a launch list, as numbers that follow from a plan's sizes."""

from collections.abc import Iterator
from typing import Any

from tir.fusion.arrays import TensorMeta
from tir.fusion.symints import hint, is_symbolic, source_of
from tir.ir import DType
from tir.runtime.abi import ArgumentWord, Trait, trait_test
from tir.runtime.arguments import CPU, Array, to_words
from tir.runtime.launch_list import Check, Move, word_of

_ALL_BITS = -1
_ADDRESSES = (ArgumentWord.VALUE, ArgumentWord.BEGIN, ArgumentWord.END)
_NUMBER_WORDS = (ArgumentWord.TRAITS, ArgumentWord.VALUE, ArgumentWord.REAL)


class Records:
    """A `position` is among the arguments of the list. The moves are for a function's first record."""

    def __init__(self) -> None:
        self.values: list[int] = []  # Those that checks and moves name by their index.
        self._indices: dict[str, int] = {}

    def _index(self, value: int) -> int:
        index = self._indices.setdefault(source_of(value), len(self.values))
        if index == len(self.values):
            self.values.append(value)
        return index

    def _check(self, position: int, word: int, value: int, mask: int = _ALL_BITS) -> Check:
        return Check(word_of(position, word), mask, self._index(value))

    def array_checks(self, position: int, array: TensorMeta, alignment: int, is_written: bool) -> Iterator[Check]:
        """That the argument is like `array`, with the same address modulo `alignment`."""
        (mask, kind), traits = trait_test(array.dtype), int(Trait.HERE | Trait.WRITABLE * is_written)
        yield self._check(position, ArgumentWord.TRAITS, kind | traits, mask | traits)
        yield self._check(position, ArgumentWord.NDIM, len(array.shape))
        is_empty, width = 0 in array.shape, DType(array.dtype).bytes
        for axis, (size, stride) in enumerate(zip(array.shape, array.strides, strict=True)):
            yield self._check(position, ArgumentWord.SHAPE + axis, size)
            if size > 1 and not is_empty:
                yield self._check(position, ArgumentWord.STRIDES + axis, stride * width)
        if alignment > 1 and not is_empty:
            yield self._check(position, ArgumentWord.VALUE, array.address % alignment, alignment - 1)

    def scalar_checks(self, position: int, dtype: DType, value: Any) -> Iterator[Check]:
        """That the argument is a number of this kind, and unless `value` is None that it is this one."""
        traits = int(Trait.NUMBER if dtype.is_float else Trait.NUMBER | Trait.SIGNED)
        yield self._check(position, ArgumentWord.TRAITS, traits, traits)
        if value is not None:
            word = ArgumentWord.REAL if dtype.is_float else ArgumentWord.VALUE
            yield self._check(position, word, _number_words(value)[word])

    def array(self, position: int, array: Array) -> list[Move]:
        """The address of `array` counts from the first element of the argument."""
        words, origin, axes = to_words(array, CPU), word_of(position, ArgumentWord.VALUE), range(len(array.shape))
        layout = [start + axis for start in (ArgumentWord.SHAPE, ArgumentWord.STRIDES) for axis in axes]
        return [
            Move(word, origin if word in _ADDRESSES else -1, self._index(words[word]))
            for word in (ArgumentWord.TRAITS, ArgumentWord.NDIM, *_ADDRESSES, *layout)
        ]

    def passed_number(self, position: int) -> list[Move]:
        return [Move(word, word_of(position, word), self._index(0)) for word in _NUMBER_WORDS]

    def number(self, value: Any) -> list[Move]:
        words = _number_words(value)
        return [Move(word, -1, self._index(words[word])) for word in _NUMBER_WORDS]


def _number_words(value: Any) -> list[int]:
    words = to_words(hint(value), CPU)
    if is_symbolic(value):  # Only an integer parameter takes a size.
        words[ArgumentWord.VALUE] = value
    return words
