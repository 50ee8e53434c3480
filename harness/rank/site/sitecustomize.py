"""A command's PYTHONPATH starts with this folder, so every Python that it starts runs this first.

That may be any Python, however old, and nothing here may keep it from starting.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))


def _attach():  # type: ignore[no-untyped-def]
    from importlib.machinery import PathFinder

    # A job with a module of that name must get its own.
    script = os.path.dirname(os.path.abspath(sys.argv[0]))
    theirs = PathFinder.find_spec("harness", [script, os.getcwd(), *sys.path])
    if theirs and theirs.origin and not os.path.isdir(os.path.dirname(theirs.origin) + "/rank"):
        return
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(_here))))
    try:
        __import__("harness")
    finally:
        del sys.path[0]
    from harness.rank.attach import attach

    attach()


sys.path[:] = [entry for entry in sys.path if entry != _here]
if sys.version_info >= (3, 10) and "RANKCHECK_COMMAND" in os.environ:
    try:  # noqa: SIM105
        _attach()
    except Exception:
        pass

# The one that this hides, if there is one.
_ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # noqa: F401
except ImportError as _error:
    sys.modules["sitecustomize"] = _ours
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
