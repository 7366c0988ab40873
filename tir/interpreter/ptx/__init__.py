"""What the intrinsics that stand for PTX instructions do, and the checks of their use."""

# Importing a module registers its instructions.
from tir.interpreter.ptx import async_proxy, barriers, cp_async, mbarrier, mma, scalar, setmaxnreg, tma, wgmma

__all__ = ["async_proxy", "barriers", "cp_async", "mbarrier", "mma", "scalar", "setmaxnreg", "tma", "wgmma"]
