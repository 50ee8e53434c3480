"""How the embedded Ray starts a worker: `python worker.py RAYS_WORKER.py [OPTION ...]`.

Ray's own script imports Ray only to start Python again, in an environment that we never ask for.
"""

import gc
import os
import runpy
import sys

if __name__ == "__main__":
    gc.disable()
    # This copy of the package, which is the driver's, takes the place of a bundle.
    _here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [os.path.dirname(os.path.dirname(_here)), *(p for p in sys.path if p != _here)]
    import harness.node.agent  # noqa: F401

    del sys.path[0]

    from ray.util import serialization_addons

    serialization_addons.apply = lambda _: None  # as in the driver
    gc.enable()
    sys.argv = [word for word in sys.argv[1:] if word not in ("-S", "-s", "--language=PYTHON")]
    runpy.run_path(sys.argv[0], run_name="__main__")
