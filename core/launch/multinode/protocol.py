"""The control messages between the head node's launcher and a worker node's.

`Hello`, `Heartbeat` and `Close` keep their tags and fields for good, so that two releases can still report a mismatch.
"""

import socket
from importlib import metadata

from msgspec import Struct

from tplocal.core.hardware.machine import Gpu, Machine
from tplocal.core.launch.environment import RankEnvironment
from tplocal.core.launch.multinode.network import Endpoint
from tplocal.core.protocol.config import WorkerConfig
from tplocal.core.protocol.reports import Report

# In both directions.


class Heartbeat(Struct, tag="Beat"):
    """Sent after a second without any other message."""


class Close(Struct, tag="Farewell"):
    """The last message: the fields of the sender's error, or none for a requested stop."""

    message: str = ""
    remedy: str = ""
    code: str = ""
    evidence: str = ""
    exit_status: int = 0


# From the head node.


class DescribeHardware(Struct, tag=True):
    """Answered by `Hardware`."""


class FetchCheckpoint(Struct, tag=True):
    """Answered by `CheckpointFetched`. A node that was given the same repository takes the head node's commit."""

    repository: str
    commit: str | None
    # A separate drafter is sharded, so every node needs it. A draft model stays on the head node.
    drafter: str | None = None
    drafter_commit: str | None = None


class RankSpec(Struct):
    """One rank to spawn. The worker node fills in its config's `tensors`, `rendezvous`, `step_fds` and `cores`."""

    worker_config: WorkerConfig
    environment: RankEnvironment
    gpu: Gpu | None


class StartRanks(Struct, tag=True):
    """Answered by `RanksStarted`."""

    ranks: list[RankSpec]
    step_endpoint: Endpoint  # where each rank's socket for the driver rank's steps connects
    store_prefix: str  # not the whole `SharedStore`: each node knows the store by an address of its own


class DumpStack(Struct, tag=True):
    """The stack comes back in a later `ProcessStatus`."""

    rank: int


class StopRanks(Struct, tag=True):
    """Answered by `RanksStopped`."""


NodeCommand = DescribeHardware | FetchCheckpoint | StartRanks | DumpStack | StopRanks


# From a worker node.


class Hello(Struct, tag="Joined"):
    """The first message."""

    name: str
    versions: str

    @classmethod
    def of_this_node(cls) -> "Hello":
        # The build of torch may differ, but its release decides NCCL's, and two releases of NCCL cannot talk.
        return cls(socket.gethostname(), ", ".join(f"{name} {_release(name)}" for name in ("tplocal", "torch")))


def _release(package: str) -> str:
    try:
        return metadata.version(package).partition("+")[0]
    except metadata.PackageNotFoundError:
        return "from a checkout"


class Hardware(Struct, tag=True):
    machine: Machine  # with only the cards that the node's --gpus picks


class CheckpointFetched(Struct, tag=True):
    fingerprint: str


class RanksStarted(Struct, tag=True):
    pids: list[int]


class RanksStopped(Struct, tag=True):
    pass


class RankOutput(Struct, tag=True):
    rank: int
    lines: list[str]


class RankReport(Struct, tag=True):
    rank: int
    report: Report


class ProcessStatus(Struct, tag=True):
    """The answers to `RankHandle`'s queries, sent whenever one changes."""

    rank: int
    hung_up: bool = False
    exit_status: int | None = None
    frozen: bool = False
    oom_kills_rose: bool | None = None
    stack: str = ""


NodeReply = Hello | Hardware | CheckpointFetched | RanksStarted | RanksStopped
RankUpdate = RankOutput | RankReport | ProcessStatus
NodeMessage = NodeReply | RankUpdate
