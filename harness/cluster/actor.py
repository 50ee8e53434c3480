"""The Ray actor that holds a node's reserved GPUs and hosts its agent.

Ray sends this class by value, so it must import nothing of ours until it has unpacked the bundle:
a node need not have rankcheck installed, and one that does may have another version.
"""

from __future__ import annotations

from typing import Any


class NodeActor:
    def __init__(self, bundle: bytes, node_id: str, setup: dict[str, Any]) -> None:
        import io
        import os
        import shutil
        import sys
        import tempfile
        import zipfile
        from pathlib import Path

        import ray
        from ray._private import utils

        # Ray moves a dead node's part of a placement group to another node.
        if ray.get_runtime_context().get_node_id() != node_id:
            raise RuntimeError("Ray gave up on the node")
        scratch = Path(tempfile.mkdtemp(prefix="rankcheck-node-"))
        if bundle:  # The embedded Ray's worker has imported the driver's own copy.
            try:
                zipfile.ZipFile(io.BytesIO(bundle)).extractall(scratch)
            except OSError as error:
                shutil.rmtree(scratch)
                raise OSError(f"can't write to {scratch.parent}: {error.strerror}") from None
            sys.path.insert(0, str(scratch / "code"))
            for name in [name for name in sys.modules if name.partition(".")[0] == "harness"]:
                del sys.modules[name]
        from harness.model.orders import NodeSetup
        from harness.node.agent import NodeAgent

        gpus = sorted(map(str, ray.get_gpu_ids()), key=lambda gpu: (len(gpu), gpu))
        # Until a rank is told its case's GPUs, nothing may touch another job's.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        # Ray kills this actor, and the evidence with it, at this share of the node's memory.
        share = float(os.environ.get("RAY_memory_usage_threshold", 0.95))  # noqa: SIM112
        limit = (share - 0.01) * utils.get_system_memory()
        self._agent = NodeAgent(
            scratch, NodeSetup(gpus=gpus, **setup), lambda: limit - utils.get_used_memory()
        )

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._agent, method)(*arguments, **keywords)
