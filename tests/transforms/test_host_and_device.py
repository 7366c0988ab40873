"""From marking device regions to launching kernels."""

import numpy as np
import pytest

import tir
from tests.support import parse
from tests.transforms.before_after import apply, assert_keeps, assert_rewrites, function
from tir import transforms
from tir.ir import LaunchKernel, walk

TWO_KERNELS = """
    count = n * 2
    for step in range(2):
        with T.launch_thread("blockIdx.x", count + step) as b:
            B[b] += step + 1
    t = T.launch_thread("threadIdx.y", 4)
    A[t] = B[t]
"""
SPLIT = [transforms.AnnotateDeviceRegions(), transforms.SplitHostDevice()]


def test_only_the_outermost_launch_is_marked_and_only_once():
    before = 'B[0] = 1\nb = T.launch_thread("blockIdx.x", 2)\nt = T.launch_thread("threadIdx.x", 2)\nA[b * 2 + t] = n'
    after = """
        B[0] = 1
        with T.device_region():
            b = T.launch_thread("blockIdx.x", 2)
            t = T.launch_thread("threadIdx.x", 2)
            A[b * 2 + t] = n
    """
    assert_rewrites(transforms.AnnotateDeviceRegions(), before, after)
    assert_keeps(transforms.AnnotateDeviceRegions(), after)


def test_a_kernel_takes_what_it_uses_and_no_more():
    module = apply(transforms.Sequential(SPLIT), TWO_KERNELS)
    params = [[param.dtype for param in func.params] for func in module.values() if func.is_kernel]
    assert params == [["handle", "int32", "int32"], ["handle", "handle"]]
    assert "launch_thread" not in module["main"].script()


def test_a_kernel_does_not_take_the_name_of_another_function():
    module = tir.IRModule({"main": function(TWO_KERNELS), "main_kernel": function("B[0] = n")})
    result = transforms.Sequential(SPLIT)(module)
    assert len(result) == 4 and result["main_kernel"] is module["main_kernel"]


def test_the_grid_is_in_terms_of_the_variables_of_the_host():
    module = apply(transforms.Sequential([*SPLIT, transforms.LowerDeviceKernelLaunch()]), TWO_KERNELS)
    shapes = [[str(size) for size in (*each.grid, *each.block)] for each in walk(module["main"], LaunchKernel)]
    assert shapes == [["count + step", "1", "1", "1", "1", "1"], ["1", "1", "1", "1", "4", "1"]]


def calling_a_kernel(argument, extent, size="8"):
    return parse(f"""
        @I.ir_module
        class Module:
            @T.prim_func
            def main(A: T.Buffer((8,), "int32"), n: T.int32):
                Module.fill(A.data, {argument})

            @T.prim_func(private=True)
            def fill(a: T.handle, count: T.int32):
                T.func_attr({{"tir.is_global_func": True}})
                size = T.int32()
                A = T.match_buffer(a, ({size},), "int32")
                half = count // 2
                t = T.launch_thread("threadIdx.x", {extent})
                A[t] = count
    """)


@pytest.mark.parametrize("argument", ["n + 4", "T.atomic_add(A[7], 1) + 6"])
def test_an_argument_takes_the_place_of_its_parameter_and_is_evaluated_once(argument):
    module = transforms.LowerDeviceKernelLaunch()(calling_a_kernel(argument, "half"))
    tir.verify_well_formed(module)
    a = np.zeros(8, "int32")
    tir.interpret(module, a, 2)
    assert a.tolist() == [6, 6, 6, 0, 0, 0, 0, int("atomic" in argument)]


@pytest.mark.parametrize(
    "extent, size, message",
    [("size", "size", "depends on `size`, which is not one of its parameters"), ("A[0]", "8", r"A\[0\]")],
)
def test_a_launch_that_the_host_cannot_size_is_refused(extent, size, message):
    with pytest.raises(tir.TirError, match=message):
        transforms.LowerDeviceKernelLaunch()(calling_a_kernel("n", extent, size))


def test_a_packed_function_takes_one_handle_and_computes_the_same():
    module = apply(transforms.MakePackedAPI(), "for i in range(n):\n    B[i] = A[i] + n")
    assert [param.dtype for param in module["main"].params] == ["handle"]
    tir.assert_structural_equal(transforms.MakePackedAPI()(module), module)


def test_a_packed_function_checks_its_arguments_before_it_writes():
    module = transforms.MakePackedAPI()(function("A[0] = 1\nB[0] = n"))
    a = np.zeros(64, "int32")
    with pytest.raises(tir.TirError, match="`B`"):
        tir.interpret(module, a, np.zeros(63, "int32"), 0)
    assert not a.any()


def test_an_entry_that_another_calls_can_still_be_called_both_ways():
    module = parse("""
        @I.ir_module
        class Module:
            @T.prim_func
            def bump(A: T.Buffer((1,), "int32")):
                A[0] += 1

            @T.prim_func
            def twice(A: T.Buffer((1,), "int32")):
                Module.bump(A.data)
                Module.bump(A.data)
    """)
    assert tir.verify_well_formed(transforms.MakePackedAPI()(module))
    a, built = np.zeros(1, "int32"), tir.build(module, "llvm")
    built["bump"](a)
    built["twice"](a)
    assert a.tolist() == [3]


def test_the_whole_pipeline_runs_kernels_in_a_host_loop(gpu):
    a, b = np.zeros(64, "int32"), np.zeros(64, "int32")
    gpu(function(TWO_KERNELS), a, b, 1)
    assert a[:4].tolist() == b[:4].tolist() == [3, 3, 2, 0]


@pytest.mark.parametrize("guard, extent, skipped", [("n > 0", "8 // n", 0), ("n < 8", "n", 5000)])
def test_a_thread_loop_that_is_not_reached_does_not_size_the_launch(gpu, guard, extent, skipped):
    body = f"""
        b = T.launch_thread("blockIdx.x", 1)
        if b == 0 and {guard}:
            for t in T.thread_binding({extent}, thread="threadIdx.x"):
                B[t] += 1
    """
    run = gpu.build(function(body))
    a, b = np.zeros(64, "int32"), np.zeros(64, "int32")
    run(a, b, skipped)
    assert not b.any()
    run(a, b, 2)
    assert b.sum() == eval(extent, {"n": 2})


def test_a_device_scope_becomes_a_kernel_for_the_target_without_its_host():
    body = """
        T.func_attr({"target": T.target("cuda -arch=sm_80", host="llvm")})
        with T.attr(0, "device_scope", 0):
            B[0] = A[1] + n
    """
    module = apply(transforms.Sequential([*SPLIT, transforms.LowerDeviceKernelLaunch()]), body)
    kernel = module["main_kernel"]
    assert kernel.target == tir.ir.Target.of("cuda -arch=sm_80") and kernel.attrs["global_symbol"] == "main_kernel"
    assert [param.name for param in kernel.params] == ["A", "B", "n"]
    tir.build(module, "cuda-sim")(np.arange(64, dtype="int32"), b := np.zeros(64, "int32"), 5)
    assert b[0] == 6


def test_the_target_of_a_build_replaces_that_of_a_region():
    func = function('with T.device_region(T.target("vulkan")):\n    B[0] = n')
    assert transforms.SplitHostDevice()(tir.IRModule({"main": func}))["main_kernel"].target.kind == "vulkan"
    assert tir.lower(func, "cuda -arch=sm_80")["main_kernel"].target.options["arch"] == "sm_80"


def test_a_region_for_the_cpu_becomes_a_function_that_still_runs(cpu):
    module = apply(transforms.SplitHostDevice(), 'with T.attr(T.target("llvm"), "target", 0):\n    B[0] = n')
    assert module["main_kernel"].return_type == "int32"
    cpu(module, np.zeros(64, "int32"), b := np.zeros(64, "int32"), 5)
    assert b[0] == 5


def with_a_gpu_function(call, **attrs):
    return parse(f"""
        @I.ir_module
        class Module:
            @T.prim_func
            def main(A: T.Buffer((8,), "int32"), n: T.int32):
                T.func_attr({{"target": T.target("llvm")}})
                {call}

            @T.prim_func
            def number(a: T.handle("int32"), count: T.int32):
                T.func_attr({{"target": T.target("cuda"), "global_symbol": "numbered", **{attrs}}})
                A = T.decl_buffer((8,), "int32", data=a)
                t = T.launch_thread("threadIdx.y", 2)
                b = T.launch_thread("blockIdx.x", count)
                A[b * 2 + t] = b + 1
    """)


LAUNCHED = {"calling_conv": 2, "tir.is_global_func": True, "tir.kernel_launch_params": ["threadIdx.y", "blockIdx.x"]}


def test_a_call_of_a_gpu_function_becomes_the_launch_that_tvm_spells_as_a_packed_call(gpu):
    lowered = with_a_gpu_function('T.call_packed("numbered", A.data, n, 2, n)', **LAUNCHED)
    before = with_a_gpu_function("Module.number(A.data, n)")
    tir.assert_structural_equal(transforms.LowerDeviceKernelLaunch()(before), lowered)
    gpu(lowered, a := np.zeros(8, "int32"), 3)
    assert a.tolist() == [1, 1, 2, 2, 3, 3, 0, 0]


def test_a_packed_launch_with_an_extent_missing_is_refused():
    with pytest.raises(tir.TirError, match="takes 2 arguments and 2 launch parameters, but is given 3"):
        with_a_gpu_function('T.call_packed("numbered", A.data, n, 2)', **LAUNCHED)
