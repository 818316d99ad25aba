"""Installs the arena as `allocator run`'s interpreter starts, then leaves no trace of itself.

Any other Python that the program starts runs this too, so it keeps to what every version can do.
"""

import os
import sys

folder = os.path.dirname(__file__)  # noqa: PTH120
sys.path[:] = [entry for entry in sys.path if entry != folder]

if os.environ.get("ALLOCATOR_RUN_PYTHON") == sys.prefix + " " + sys.version:
    loaded = set(sys.modules)
    from importlib import util

    # The hooks need little of the package, and the rest would cost a small program most of a MiB.
    package = os.path.normpath(folder + "/../..")
    spec = None if "allocator" in loaded else util.find_spec("allocator")
    if spec and spec.origin == package + "/__init__.py":
        sys.modules["allocator"] = util.module_from_spec(spec)
    # For a copy of the package that was found through the working directory.
    sys.path.append(os.path.normpath(package + "/.."))
    try:
        from allocator import _startup
    finally:
        sys.path.pop()
    _startup.start()
    _startup.give_way_to_the_program(sys.modules.keys() - loaded)

# On to the sitecustomize that this one hides. If there is none, `site` expects the ImportError.
this_module = sys.modules.pop(__name__)
__import__("sitecustomize")
