"""Has Triton run kernels in its interpreter, on the CPU."""

import importlib.metadata
import os
import sys


def use_interpreter():
    """Call it before Triton is first imported, which transformers may do."""
    os.environ["TRITON_INTERPRET"] = "1"
    if sys.platform == "linux" and importlib.metadata.version("triton").startswith("3.6."):
        _mend_loop_bounds()


def _mend_loop_bounds():
    """Triton 3.6 calls `int` on an array of one element, which recent releases of numpy refuse."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend
