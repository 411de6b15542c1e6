"""The `jit` of jaxkern's own functions, which keeps their executables on disk between processes.

- `function`: the decorator, and the dispatch of a call to a program in memory.
- `program`: loading or compiling the program for one signature.
- `keys`: the disk key, which describes everything that a program depends on.
- `source`: the hash of jaxkern's source, and whether the running code still matches it.
- `directory`: the entries on disk.

The disk key names a function but does not trace it. A decorated function must therefore depend only
on its arguments, constants of the source, JAX's configuration and the device.
"""

from jaxkern.support.compilation.function import CompiledFunction, jit

__all__ = ["CompiledFunction", "jit"]
