import os
import subprocess
import sys

import pytest

from tests.usage.processes import PATIENCE


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, pytestconfig):
    """What two gloo processes print. They meet through a file and talk on the loopback."""
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    logs, processes = [folder / "0.log", folder / "1.log"], []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", "tests.usage.ranks", str(rank), folder / "store"]
            with log.open("w") as file:
                settings = {"cwd": pytestconfig.rootpath, "env": environment}
                processes.append(subprocess.Popen(command, stdout=file, stderr=file, **settings))
        for process in processes:
            process.wait(PATIENCE)
    finally:
        for process in processes:
            process.kill()
    return [log.read_text() for log in logs]


@pytest.mark.parametrize("job", ["DistributedDataParallel", "FSDP2", "sharded search"])
def test_two_processes_agree_with_eager(job, outputs):
    for output in outputs:
        assert f"passed: {job}" in output, output
