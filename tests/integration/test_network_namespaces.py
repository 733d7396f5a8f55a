"""Two nodes in network namespaces of their own, each of which maps its host name to loopback as Debian does."""

import json
import os
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from relood.data.sources import load_image_list
from relood.fingerprints import compute_dataset_fingerprint
from relood.training import distributed
from tests.helpers.forked_processes import run_forked
from tests.helpers.slurm import create_srun_variables
from tests.helpers.training import format_flags, read_files

pytestmark = pytest.mark.slow

ADDRESSES = {"IPv4": ["192.0.2.1/24", "192.0.2.2/24"], "IPv6": ["2001:db8::1/64", "2001:db8::2/64"]}
# The host name and both files change only in the new namespaces.
ENTER_NODE_SCRIPT = """
hostname "$1"; mount --bind "$1.hosts" /etc/hosts; mount --bind nsswitch.conf /etc/nsswitch.conf; shift; exec "$@"
"""


def run_ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


@pytest.fixture
def namespaces(request, tmp_path):
    """The names of two network namespaces that are connected by a veth pair."""
    namespaces = [f"relood-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", namespaces[0]]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("network namespaces need root and iproute2")
    request.addfinalizer(lambda: run_ip(f"netns delete {namespaces[0]}"))
    run_ip(f"netns add {namespaces[1]}")
    request.addfinalizer(lambda: run_ip(f"netns delete {namespaces[1]}"))
    run_ip(f"-n {namespaces[0]} link add net0 type veth peer name net1 netns {namespaces[1]}")
    addresses = ADDRESSES[getattr(request, "param", "IPv4")]
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")
    for index, (namespace, address) in enumerate(zip(namespaces, addresses, strict=True)):
        run_ip(f"-n {namespace} address add {address} dev net{index} {'nodad' if ':' in address else ''}")
        for interface in ("lo", f"net{index}"):
            run_ip(f"-n {namespace} link set {interface} up")
        peer = f"{addresses[1 - index].partition('/')[0]} node{2 - index}"
        (tmp_path / f"node{index + 1}.hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 node{index + 1}\n{peer}\n")
    return namespaces


@pytest.fixture
def run_on_nodes(namespaces, tmp_path):
    """A function that runs a command on node1 and node2, and returns each node's exit status and stderr."""

    def run_command(command, **variables):
        processes = []
        try:
            for rank, namespace in enumerate(namespaces):
                prefix = [
                    "ip",
                    "netns",
                    "exec",
                    namespace,
                    "unshare",
                    "--uts",
                    "--mount",
                    "sh",
                    "-ec",
                    ENTER_NODE_SCRIPT,
                ]
                environment = os.environ | create_srun_variables([1, 1], rank) | variables
                with (tmp_path / f"{rank}.log").open("w") as log:
                    arguments = [*prefix, "sh", f"node{rank + 1}", *command]
                    processes.append(subprocess.Popen(arguments, cwd=tmp_path, env=environment, stderr=log))
            statuses = [process.wait(timeout=180) for process in processes]
            return [(status, (tmp_path / f"{rank}.log").read_text()) for rank, status in enumerate(statuses)]
        finally:
            for process in processes:
                process.terminate()

    return run_command


@pytest.fixture
def train_arguments(fast_training_overrides):
    overrides = fast_training_overrides | {"trainer.devices": "auto"}
    return ["--config=demo", "--out=run", *format_flags(overrides)]


def assert_trained_on_two_ranks(results, directory):
    for status, stderr in results:
        assert status == 0, stderr
    assert json.loads((directory / "summary.json").read_text())["images"] == 2 * 4 * 16


@pytest.mark.parametrize("namespaces", ["IPv4", pytest.param("IPv6", marks=pytest.mark.release)], indirect=True)
def test_train_connects_nodes_under_srun(run_on_nodes, train_arguments, color_dataset, tmp_path):
    results = run_on_nodes([sys.executable, "-m", "relood", "train", *train_arguments])
    assert_trained_on_two_ranks(results, tmp_path / "run")
    facts = torch.load(tmp_path / "run/last.ckpt")["relood"]["facts"]
    assert facts["data"] == compute_dataset_fingerprint(load_image_list(color_dataset / "train"))


@pytest.mark.release
@pytest.mark.parametrize("host", ["node1", "192.0.2.1"])
def test_train_connects_nodes_under_torchrun(run_on_nodes, train_arguments, tmp_path, host):
    script = Path(__file__).parents[2] / "scripts/torchrun.sh"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    results = run_on_nodes([script, *train_arguments], NODES="2", DEVICES="1", RENDEZVOUS=f"{host}:29500", PATH=path)
    assert_trained_on_two_ranks(results, tmp_path / "run")


@pytest.mark.release
def test_train_writes_nothing_when_ranks_reject_images(run_on_nodes, train_arguments, color_dataset, tmp_path):
    images = shutil.copytree(color_dataset / "train", tmp_path / "images")
    command = [sys.executable, "-m", "relood", "train", *train_arguments, f"--data.root={images}"]
    assert_trained_on_two_ranks(run_on_nodes(command), tmp_path / "run")
    expected = read_files(tmp_path / "run")
    shutil.copy(images / "class0/0.png", images / "class7/7.png")
    for status, stderr in run_on_nodes([*command, "--trainer.max_steps=5"]):
        assert status == 2 and "does not hold the images" in stderr
    assert read_files(tmp_path / "run") == expected


def connect_watchdog(namespace):
    with Path("/run/netns", namespace).open() as file:
        os.setns(file, os.CLONE_NEWNET)
    distributed._CONNECT_TIMEOUT = timedelta(seconds=1)
    with distributed.Watchdog() as watchdog:
        watchdog.connect(int(os.environ["RANK"]), 2)


def test_watchdog_reports_unreachable_interface_from_environment(namespaces):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500"}
    for status, output in run_forked(connect_watchdog, namespaces, [variables | {"RANK": rank} for rank in "01"]):
        assert status == 1 and "cannot connect to the others" in output and "Gloo" in output
