import numpy as np
import pytest

import tir
from tir.ir import Target
from tir.script import T, from_source


@T.prim_func
def scale(a: T.handle, factor: T.float32):
    rows, columns = T.int32(), T.int32()
    A = T.match_buffer(a, (rows, columns), "float32")
    for i, j in T.grid(rows, columns * 1):
        A[i, j] = A[i, j] * factor


def test_with_attr_gives_a_new_function():
    noted = scale.with_attr("tir.noalias", T.bool(True)).with_attr({"sizes": [1, 2]})
    assert noted.attrs == {"global_symbol": "scale", "sizes": (1, 2), "tir.noalias": True}
    assert scale.attrs == {"global_symbol": "scale"}
    assert from_source(noted.script()).attrs == noted.attrs
    assert tir.structural_equal(noted.without_attr("sizes").without_attr("tir.noalias"), scale)


def test_a_module_is_a_mapping_in_which_main_finds_the_only_entry():
    module = tir.IRModule.from_expr(scale)
    assert list(module) == ["scale"]
    assert module["scale"] is module["main"] is scale
    assert list(tir.IRModule.from_expr(scale.without_attr("global_symbol"))) == ["main"]
    assert tir.IRModule({"other": scale})["other"].name == "other"
    assert module.get("missing") is None


def test_what_only_holds_a_program_is_told_how_to_give_it():
    with pytest.raises(tir.TirError, match="pass the schedule's `mod`"):
        tir.build(tir.Schedule(scale))
    with pytest.raises(tir.TirError, match="get_tir"):
        tir.build(tir.jit(lambda: scale))


def test_show_prints_the_script(capsys):
    module = tir.IRModule.from_expr(scale)
    scale.show()
    module.show()
    assert capsys.readouterr().out == f"{scale.script()}\n{module.script()}\n"


def test_specialize_fixes_sizes_and_removes_fixed_scalars(cpu):
    fixed = scale.specialize({"A": (2, 3), "factor": 2})
    assert 'def scale(A: T.Buffer((2, 3), "float32")):' in fixed.script()
    array = np.ones((2, 3), "float32")
    cpu(fixed, array)
    assert array.tolist() == [[2, 2, 2]] * 2


def test_a_size_that_is_not_fixed_still_comes_from_the_array(cpu):
    array = np.ones((5, 3), "float32")
    cpu(scale.specialize({"columns": 3}), array, 4.0)
    assert (array == 4).all()


MISUSES = {
    "has no function `other`\n  hint: it has scale": lambda: tir.IRModule.from_expr(scale)["other"],
    "made from a dict": lambda: tir.IRModule(scale),
    "`main` must be a PrimFunc": lambda: tir.IRModule({"main": print}),
    "needs a Python name, not 'a b'": lambda: tir.IRModule({"a b": scale}),
    "attributes of an IRModule are a dict": lambda: tir.IRModule({}, 3),
    "cannot be changed": lambda: tir.IRModule().__setitem__("main", scale),
    "the key of an attribute is a string": lambda: scale.with_attr(3, 4),
    "an attribute cannot hold": lambda: scale.with_attr("key", object()),
    "has to be built before it is called": lambda: scale(np.ones((1, 1)), 2.0),
    "specialize takes a dict": lambda: scale.specialize(3),
    "no parameter or size `depth`": lambda: scale.specialize({"depth": 3}),
    "`rows` is int32, and cannot be 1.5": lambda: scale.specialize({"rows": 1.5}),
    "`rows` would be both 2 and 3": lambda: scale.specialize({"A": (2, 2), "rows": 3}),
    "needs a 2-dimensional shape": lambda: scale.specialize({"A": (2,)}),
    "does not describe a target": lambda: Target.of({"arch": "sm_80"}),
}


@pytest.mark.parametrize("message", MISUSES)
def test_a_misuse_is_named(message):
    with pytest.raises(tir.TirError, match=message):
        MISUSES[message]()


def test_a_target_is_the_same_as_text_and_as_a_dict():
    stated = Target.of({"kind": "cuda", "arch": "sm_80", "threads": 64})
    assert Target.of("cuda -threads=64 -arch=sm_80") == Target.of("cuda --arch sm_80 -threads=64") == stated
