"""`tir.jit`: functions that are specialised, built and tuned on their first call, and allocate their outputs."""
