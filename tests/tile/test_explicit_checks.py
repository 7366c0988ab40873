import numpy as np
import pytest

import tir
from tir.script import T


@pytest.mark.parametrize("target", ["llvm", "cuda-sim"])
def test_a_checked_index_fails_where_a_plain_one_reads_zero(target):
    @T.prim_func
    def lookup(Table: T.Buffer((3,), "float32"), Keys: T.Buffer((2,), "int32"), Out: T.Buffer((2,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(2):
                Out[i] = Table[T.check_index(Keys[i], 3)] + Table[Keys[i] + 1]

    run, table, out = tir.build(lookup, target), np.float32([1, 2, 4]), np.zeros(2, "float32")
    run(table, np.int32([0, 2]), out)
    assert out.tolist() == [3, 4]
    with pytest.raises(tir.TirError, match="index 3 is out of bounds"):
        run(table, np.int32([0, 3]), out)
