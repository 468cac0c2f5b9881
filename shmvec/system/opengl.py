"""Whether this process has drawn with OpenGL. If so, a forked copy of it hangs when it draws."""

import contextlib
import ctypes
import os

from shmvec.system.resources import thread_names

_CURRENT_CONTEXT = {
    "libOSMesa.so.8": "OSMesaGetCurrentContext",
    "libEGL.so.1": "eglGetCurrentContext",
    "libGL.so.1": "glXGetCurrentContext",
}


def has_used_opengl() -> bool:
    """Whether this process has used OpenGL.

    A library that is merely loaded, as by `import mujoco`, does not count.
    """
    for library, name in _CURRENT_CONTEXT.items():
        with contextlib.suppress(OSError, AttributeError):  # the library is not loaded
            current_context = getattr(ctypes.CDLL(library, os.RTLD_NOLOAD), name)
            current_context.restype = ctypes.c_void_p
            if current_context():
                return True
    # Mesa's software renderer keeps its threads after the last context is gone.
    return any(name.startswith("llvmpipe") for name in thread_names())
