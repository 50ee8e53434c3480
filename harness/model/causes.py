"""Every value of `cause`, and what to try for it."""

from __future__ import annotations

from collections.abc import Sequence

from harness.model.vocabulary import Word


class Cause(Word):
    """Each is its name, its advice, and perhaps other advice for where rankcheck ran the job."""

    advice: list[str]
    #: It asks for nothing that a run records anyway, such as stacks, logs and collectives.
    live_advice: list[str]

    def __new__(cls, name: str, advice: Sequence[str] = (), live: Sequence[str] = ()) -> Cause:
        cause = str.__new__(cls, name)
        cause._value_, cause.advice, cause.live_advice = name, [*advice], [*(live or advice)]
        return cause

    COLLECTIVE_TIMEOUT = (
        "collective-timeout",
        [
            "Find the rank that did not report a timeout, and read its log or stack (py-spy dump "
            "--pid PID).",
            "Rerun with TORCH_FR_BUFFER_SIZE=2000 TORCH_NCCL_TRACE_BUFFER_SIZE=2000 "
            "TORCH_NCCL_DUMP_ON_TIMEOUT=1 and give the dumps to `rankcheck explain`, or run the "
            "script under `rankcheck exec`.",
        ],
        [
            "`rankcheck triage` on this case tries other transports and nodes; `rankcheck "
            "doctor` tests each link.",
            "If one collective is meant to take this long, raise --stall.",
        ],
    )
    COLLECTIVE_MISMATCH = (
        "collective-mismatch",
        [
            "Look for a branch, a loop count or a tensor shape that depends on the rank or on "
            "its data.",
            "Rerun with TORCH_DISTRIBUTED_DEBUG=DETAIL, which stops at the first collective that "
            "differs.",
        ],
        [
            "Look for a branch, a loop count or a tensor shape that depends on the rank or on "
            "its data.",
        ],
    )
    SEGFAULT = (
        "segfault",
        [
            "Rerun with PYTHONFAULTHANDLER=1 for the Python stack, or under gdb for the native "
            "one.",
            "Check that every compiled extension was built for this torch and CUDA, then try "
            "another torch or NCCL release.",
        ],
        [
            "Check that every compiled extension was built for this torch and CUDA, then try "
            "another torch or NCCL release.",
            "`rankcheck triage` on this case finds the smallest change that avoids it.",
        ],
    )
    SHM_EXHAUSTED = (
        "shm-exhausted",
        [
            "Check `df -h /dev/shm`, and enlarge it: --shm-size=16g or --ipc=host in Docker, a "
            "memory-backed emptyDir in Kubernetes.",
            "To confirm, try NCCL_SHM_DISABLE=1 or fewer data loader workers.",
        ],
    )
    DISK_FULL = (
        "disk-full",
        [
            "Check `df -h`, `df -i` and the quota of the folder that was being written: "
            "checkpoints, logs, TMPDIR, or a cache under the home folder.",
            "Free some space, or write elsewhere. The file that was being written is incomplete.",
        ],
    )
    HOST_OOM = (
        "host-oom",
        [
            "Confirm with `dmesg -T | grep -i oom`, or the scheduler's record of the job's memory.",
            "Raise the memory limit, use fewer data loader workers, or avoid loading the whole "
            "model on every rank.",
        ],
    )
    OS_LIMIT = (
        "os-limit",
        [
            "Run `ulimit -a` inside the job, where limits can be lower than in a shell, and raise "
            "the one that ran out: -n for open files, -u for threads, or a container's pids limit.",
            "Use fewer data loader workers, and look for files or threads that are never closed.",
        ],
    )
    GPU_OOM = (
        "gpu-oom",
        [
            "Lower the micro-batch size, checkpoint activations, or shard more (FSDP, ZeRO-3).",
            "Check with nvidia-smi that no other process or rank is using that GPU.",
        ],
    )
    DUPLICATE_GPU = (
        "duplicate-gpu",
        [
            "Call torch.cuda.set_device(LOCAL_RANK) before the first collective.",
            "Start no more ranks on a node than it has visible GPUs.",
        ],
    )
    INVALID_DEVICE = (
        "invalid-device",
        [
            "Compare the ranks per node with CUDA_VISIBLE_DEVICES and `nvidia-smi -L`.",
            "Choose the device by LOCAL_RANK, not by the global rank.",
        ],
    )
    DRIVER_MISMATCH = (
        "driver-mismatch",
        [
            "Compare the CUDA version in nvidia-smi with torch.version.cuda; upgrade the driver, "
            "or install a torch built for an older CUDA.",
            "After a driver upgrade, reboot or reload the kernel modules.",
        ],
    )
    UNSUPPORTED_ARCH = (
        "unsupported-arch",
        [
            "Compare torch.cuda.get_device_capability() with torch.cuda.get_arch_list(), and "
            "install a build that covers this GPU.",
            "Rebuild extensions with TORCH_CUDA_ARCH_LIST set for this GPU.",
        ],
    )
    LIBRARY_MISMATCH = (
        "library-mismatch",
        [
            "Reinstall or rebuild the library that failed to load against the installed torch "
            "and CUDA (pip install --no-build-isolation --no-cache-dir).",
            "Check LD_PRELOAD and LD_LIBRARY_PATH for another copy of NCCL, cuDNN or CUDA, and "
            "that every node has the same versions.",
        ],
    )
    NETWORK_INTERFACE = (
        "network-interface",
        [
            "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to one interface that every node can "
            "reach (see `ip -br addr`).",
            "Check that no firewall blocks high ports between nodes; `rankcheck doctor` tests "
            "the links.",
            "If torchrun had just restarted the ranks, they may have read their old addresses: set "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 (pytorch/pytorch#167288).",
        ],
    )
    INFINIBAND = (
        "infiniband",
        [
            "Check that `ulimit -l` is unlimited and that ibstat shows active ports; check "
            "NCCL_IB_HCA and, on RoCE, NCCL_IB_GID_INDEX.",
            "To confirm, try NCCL_IB_DISABLE=1.",
        ],
    )
    P2P = (
        "p2p",
        [
            "To confirm, try NCCL_P2P_DISABLE=1.",
            "Check `nvidia-smi topo -p2p r`, and whether ACS or the IOMMU is on.",
        ],
    )
    RENDEZVOUS = (
        "rendezvous",
        [
            "Check that every node has the same MASTER_ADDR, MASTER_PORT and world size, and can "
            "reach that address.",
            "Check that every rank started: one that fails before init_process_group leaves the "
            "others waiting.",
        ],
    )
    PEER_LOST = (
        "peer-lost",
        [
            "Read the logs of the other ranks and nodes: the first to stop holds the cause.",
            "If it left no message, check dmesg on its node for the OOM killer or an Xid.",
        ],
        [
            "No rank here failed first, so suspect the network: `rankcheck doctor` tests each "
            "link.",
        ],
    )
    GPU_HARDWARE = (
        "gpu-hardware",
        [
            "Check `dmesg -T | grep -i -E 'xid|nvrm'` and `nvidia-smi -q -d ECC,ROW_REMAPPER` on "
            "that node.",
            "Take the node out of use, and run `dcgmi diag -r 3` on it.",
        ],
    )
    ILLEGAL_MEMORY_ACCESS = (
        "illegal-memory-access",
        [
            "Rerun with CUDA_LAUNCH_BLOCKING=1: the error is reported later than the kernel that "
            "caused it.",
            "Check indices and labels against their ranges, and run compute-sanitizer on a small "
            "case.",
        ],
    )
    FP8_UNSUPPORTED = (
        "fp8-unsupported",
        [
            "FP8 needs compute capability 8.9 or higher (Ada, Hopper, Blackwell), and some "
            "recipes need more. Use bf16, or a recipe that this GPU supports.",
        ],
    )
    PARALLEL_CONFIG = (
        "parallel-config",
        [
            "Make the parallel sizes multiply out to the world size, and make heads, hidden "
            "size, layers and batch size divide by them.",
        ],
    )
    BUILD_FAILURE = (
        "build-failure",
        [
            "Read the first compiler error: later errors about a missing module or attribute "
            "follow from it.",
            "Check that nvcc matches torch.version.cuda and that ninja and a C++ compiler are "
            "installed, then clear TORCH_EXTENSIONS_DIR.",
        ],
    )
    RANK_STUCK = (
        "rank-stuck",
        [
            "Look at where the stuck rank is: a data loader, a lock, file I/O, or a branch that "
            "the others did not take.",
            "If it is only slow, raise --stall or --timeout.",
        ],
    )
    RANK_EXITED = (
        "rank-exited",
        [
            "Look for a return, break or sys.exit that only some ranks reach, or for data that "
            "runs out sooner on one rank.",
        ],
    )
    KILLED = (
        "killed",
        [
            "Find who sent the signal: the OOM killer (dmesg), the scheduler (a time limit, "
            "preemption), a closed terminal, or a person.",
        ],
    )
    NODE_LOST = (
        "node-lost",
        [
            "Check whether the node rebooted, was preempted or lost its network, and run "
            "`rankcheck doctor` before using it again.",
        ],
    )
    WRONG_RESULT = (
        "wrong-result",
        [
            "Rerun to see whether it repeats, then use `rankcheck triage` to find the smallest "
            "change that passes.",
            "On NCCL, try NCCL_ALGO=Ring and NCCL_PROTO=Simple to tell a communication fault "
            "from a numerical one.",
        ],
    )
    NUMERICAL = (
        "numerical",
        [
            "Resume from the last good checkpoint. If it fails at the same step, suspect the data "
            "or the learning rate; if only on one GPU, suspect that GPU.",
            "Use bf16 instead of fp16, clip the gradients, or lower the learning rate. "
            "torch.autograd.set_detect_anomaly(True) finds the first operation that goes wrong.",
        ],
    )
    REPLICA_DRIFT = (
        "replica-drift",
        [
            "Look for a learning rate, a schedule, a skipped step or a change to the weights that "
            "depends on the rank, and for a forward pass that goes around the data-parallel "
            "wrapper.",
            "If the code is the same on every rank, run `rankcheck doctor` on the culprit's node.",
        ],
    )
    USER_ERROR = (
        "user-error",
        [
            "Fix the exception. Errors on other ranks follow from it.",
        ],
    )
    UNKNOWN = (
        "unknown",
        [
            "Rerun with NCCL_DEBUG=INFO PYTHONFAULTHANDLER=1, and keep the output of every rank.",
            "Run the script under `rankcheck exec`, which records each rank's collectives and "
            "stack.",
        ],
        [
            "Read the ranks' logs and stacks in the evidence; `rankcheck triage` on this case "
            "finds the smallest change that avoids it.",
        ],
    )
    NONE = (
        "none",
        [
            "If the job hung or failed all the same, add the other ranks' logs, or run it under "
            "`rankcheck exec`.",
        ],
    )
