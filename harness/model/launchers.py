"""Every way to start a case's ranks. Planning, nodes, triage and `exec` all read this table."""

from __future__ import annotations

from dataclasses import dataclass

from harness.model.vocabulary import Word


@dataclass(frozen=True)
class Method:
    meaning: str  # completes "it passes with ..."
    instead: tuple[str, ...]  # the launchers for triage to try, nearest first
    #: What follows `python` on each node, up to the script; empty if the node starts the ranks.
    #: The fields are those of `harness.node.launchers`. A word whose field is None is left out.
    command: str = ""
    on_one_node: str = ""  # in place of `command`
    needs: tuple[str, ...] = ()  # modules, other than torch
    numbers_gpus: bool = False  # it can't take a GPU's UUID


_SIZE = "--nnodes={nodes} --nproc-per-node={local_ranks}"
_STATIC = "--node-rank={node} --master-addr={master} --master-port={port}"


class Launcher(Word):
    method: Method

    def __new__(cls, name: str, method: Method = Method("", ())) -> Launcher:
        launcher = str.__new__(cls, name)
        launcher._value_, launcher.method = name, method
        return launcher

    FORK = "fork", Method("ranks forked from a warm interpreter", instead=("fresh",))
    REUSE = "reuse", Method("ranks that run one case after another", instead=("fork",))
    FRESH = (
        "fresh",
        Method("a new interpreter for each rank, and no launcher", instead=("torchrun-static",)),
    )
    COMMAND = "command", Method("its own launch line", instead=())
    TORCHRUN = (
        "torchrun",
        Method(
            "the c10d rendezvous",
            instead=("torchrun-static", "fresh"),
            command=f"-m torch.distributed.run {_SIZE} --rdzv-backend=c10d "
            "--rdzv-endpoint={endpoint} --rdzv-id={key} --rdzv-conf=is_host={is_master} "
            "--local-addr={address}",
            # On an embedded Ray, the host's name must not lead ranks off loopback.
            on_one_node=f"-m torch.distributed.run {_SIZE} --standalone --local-addr={{loopback}}",
        ),
    )
    TORCHRUN_STATIC = (
        "torchrun-static",
        Method(
            "the static rendezvous",
            instead=("torchrun", "fresh"),
            command=f"-m torch.distributed.run {_SIZE} {_STATIC}",
        ),
    )
    LAUNCH = (
        "launch",
        Method(
            "torch.distributed.launch",
            instead=("torchrun-static", "fresh"),
            command=f"-m torch.distributed.launch --use-env {_SIZE} {_STATIC}",
        ),
    )
    DEEPSPEED = (
        "deepspeed",
        Method(
            "DeepSpeed's launcher",
            instead=("torchrun-static", "fresh"),
            # --num_gpus would count from GPU 0, whatever Ray reserved.
            command="-m deepspeed.launcher.runner --hostfile={hostfile} --include={slots} "
            "--no_ssh --node_rank={node} --master_addr={master} --master_port={port}",
            needs=("deepspeed",),
            numbers_gpus=True,
        ),
    )

    @property
    def is_program(self) -> bool:
        """Whether a launcher's own process stands between the node and the ranks."""
        return bool(self.method.command)


#: By the names that `exec --launcher` takes. A script imports for itself, so is never forked.
FOR_SCRIPTS = {"direct": Launcher.FRESH} | {str(way): way for way in Launcher if way.is_program}
