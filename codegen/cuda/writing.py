"""Has TVM write CUDA source, and do no more.

Where it finds a driver, it would go on to compile the source at once, and without our prelude. Its
switch for that is an environment variable, which a user's own TVM code would obey too. So we take
the source from the hook that comes in between, and stop there.
"""

from __future__ import annotations

import threading
from typing import Any

import tvm_ffi

from ...base.forks import fork_safe_lock

_HOOK = "tvm_callback_cuda_postproc"
_hooked = fork_safe_lock()


def written_by_tvm(module: Any, target: Any) -> str:
    thread = threading.get_ident()
    sources: list[str] = []

    def hook(source: str, its_target: Any) -> Any:
        if threading.get_ident() == thread:
            sources.append(str(source))
            raise RuntimeError("stop here")
        return users_hook(source, its_target) if users_hook else source

    with _hooked:
        users_hook = tvm_ffi.get_global_func(_HOOK, allow_missing=True)
        tvm_ffi.register_global_func(_HOOK, hook, override=True)
        try:
            tvm_ffi.get_global_func("target.build.cuda")(module, target)
        except RuntimeError:
            if not sources:
                raise
        finally:
            if users_hook:
                tvm_ffi.register_global_func(_HOOK, users_hook, override=True)
            else:
                tvm_ffi.remove_global_func(_HOOK)
    return sources[0]
