"""Compiles a scheduled kernel to an LLVM module, with TVM."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import tirx

from ...dsl.ir.kernel import Kernel
from ...schedules.machine import Cpu
from .statements import ENTRY, allocating_on_cpu, taking_table


def _module(function: Any, target: Any) -> Any:
    return tirx.transform.BindTarget(target.with_host(target))(tvm.IRModule({ENTRY: function}))


def compile_loops(function: Any, machine: Cpu) -> Any:
    """Compile one of our own schedules."""
    target = machine.tvm_target(**{"opt-level": 2})
    # None of TVM's usual passes run. The loops need none, and its simplifier rewrites floats
    # unsafely: it turns x * 0 into 0, and (x + 1e8) - 1e8 into x.
    module = tirx.transform.MakePackedAPI()(_module(function, target))
    return tvm.get_global_func("target.build.llvm")(module, target)


def compile_stock(kernel: Kernel, machine: Cpu, trace: str) -> Any:
    """Compile the kernel's TE form under a trace from TVM's own space, with all of TVM's passes."""
    from ...schedules.search import replayed
    from .opaque import Opaque
    from .te import te_function

    opaque, target = Opaque(), machine.tvm_target()
    function = taking_table(replayed(te_function(kernel, opaque), trace).mod["main"])
    pipeline, last_passes, _ = tirx.get_tir_pipeline("s_tir")
    module = pipeline(_module(function, target))
    module[ENTRY] = allocating_on_cpu(module[ENTRY])
    module = opaque.revealed(last_passes()(module))
    return tvm.get_global_func("target.build.llvm")(module, target)
