"""Two hosts on this machine: in network namespaces of their own under torchrun, or on loopback without it."""

import json
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
from torch.distributed import TCPStore

from support.processes import Launcher

INTERFACE = "wire"
_POST = """
import sys, urllib.request as r
request = r.Request(sys.argv[1], sys.argv[2].encode(), {"Content-Type": "application/json"})
print(r.build_opener(r.ProxyHandler({})).open(request).read().decode())
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


class Network:
    """Two namespaces with a cable between them, and no other way out."""

    def __init__(self, names):
        self.names = names

    def inside(self, host):
        return ["ip", "netns", "exec", self.names[host]]

    def processes(self, host):
        pids = subprocess.check_output(["ip", "netns", "pids", self.names[host]], text=True).split()
        found = []
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return found

    def power_off(self, host):
        """All are frozen first: a launcher that outlived its torchrun by a moment would say goodbye."""
        processes = self.processes(host)
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    end(process)

    def pull_the_cable(self):
        ip("-n", self.names[1], "link", "set", INTERFACE, "down")

    def launcher(self, host, *arguments):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--node-rank", str(host)]
        first = "10.213.0.1" if host else "127.0.0.1"  # each host may know the first by another address
        program = [*self.inside(host), *torchrun, "--master-addr", first, "--master-port", "29500"]
        return Launcher(*arguments, "--interface", INTERFACE, program=[*program, "-m", "tplocal"])

    def post(self, url, body):
        command = [*self.inside(0), sys.executable, "-c", _POST, url, json.dumps(body)]
        return json.loads(subprocess.check_output(command, timeout=200))


@contextmanager
def private_network():
    network = Network([f"tplocal-{secrets.token_hex(4)}-{host}" for host in range(2)])
    with ExitStack() as made:
        try:
            for host, name in enumerate(network.names):
                ip("netns", "add", name)
                made.callback(ip, "netns", "delete", name)
                made.callback(network.power_off, host)
            first, second = network.names
            ip("-n", first, "link", "add", INTERFACE, "type", "veth", "peer", "name", INTERFACE, "netns", second)
        except FileNotFoundError:
            pytest.skip("needs the ip command, from iproute2")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the privilege to make network namespaces: {error.stderr.strip()}")
        for host, name in enumerate(network.names):
            ip("-n", name, "address", "add", f"10.213.0.{host + 1}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                ip("-n", name, "link", "set", interface, "up")
        yield network


def torchrun_variables(host, port=1):
    return {
        "TORCHELASTIC_RUN_ID": "test",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "RANK": str(host),
        "WORLD_SIZE": "2",
    }


@contextmanager
def on_loopback(first_arguments, second_arguments, second_env=None):
    """This process stands in for torchrun, which spares importing torch twice more."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    with (
        Launcher(*first_arguments, "--interface", "lo", env=torchrun_variables(0, store.port)) as first,
        Launcher(
            *second_arguments, "--interface", "lo", env=torchrun_variables(1, port) | (second_env or {})
        ) as second,
    ):
        yield first, second
