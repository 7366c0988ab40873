"""Philox numbers in script."""

import numpy as np
import pytest

import tir
from tests.support import assert_round_trips, parse


def test_every_target_gives_the_published_words_and_floats_made_of_them(anywhere):
    program = parse(f"""
        @T.prim_func
        def main(State: T.Buffer((2, 3), "uint64"), Words: T.Buffer((2, 4), "uint32"), Out: T.Buffer((2,), "float32")):
            for i in {anywhere.loop(2)}:
                Words[i, 0:4] = T.philox(State[i, 0], State[i, 1], State[i, 2])
                Out[i] = T.rand(0, i)
    """)
    state = np.array([[0, 0, 0], [0x299F31D0A4093822, 0x85A308D3243F6A88, 0x0370734413198A2E]], "uint64")
    words, out = np.zeros((2, 4), "uint32"), np.zeros(2, "float32")
    assert_round_trips(program)
    anywhere(program, state, words, out, is_verified=False)
    # These are among the known answers of Random123.
    assert words.tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ]
    assert out.tolist() == ((words[0, :2] >> 8) / 2**24).tolist()


def test_plain_loops_are_scheduled_and_the_normal_numbers_are_normal():
    program = parse("""
        @T.prim_func
        def main(Out: T.Buffer((20000,), "float32"), seed: T.int64):
            for i in range(20000):
                Out[i] = T.randn(seed, i)
    """)
    module, (first, second) = tir.build(program, "cuda-sim"), np.zeros((2, 20000), "float32")
    module(first, 1)
    module(second, -1)
    assert set(module.rules.values()) == {"pointwise"}
    moments = [first.mean(), first.var(), (first**4).mean() / 3, (first * second).mean()]
    np.testing.assert_allclose(moments, [0, 1, 1, 0], atol=0.06)


def test_a_float_is_no_seed():
    with pytest.raises(tir.TirError, match="each operand of T.rand must be an integer"):
        parse("@T.prim_func\ndef main():\n return T.rand(0.5, 1)")
