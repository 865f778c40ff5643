"""Lets kernels run on another library's threads. Its idle ones would spin, and keep ours from the cores."""

import ctypes

# While it is not null, the function that runs parallel loops. It is called as
# `int32 f(int64 begin, int64 end, int64 grain, void (*run)(int64 begin, int64 end, void *), void *)`.
# Either pool gives the same results, so threads that race for it can only lose time.
parallel_for = ctypes.c_void_p()
