"""Several gloo processes under torchrun, and runs that are interrupted."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from harness import Server, voxels_of
from support import save_vessels, wait_for
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import VESSEL

COMMAND = [sys.executable, "-m", "vessel_tumor.cli"]
LAUNCH = (
    "import sys; from vessel_tumor.training.launch import torchrun; sys.exit(torchrun(2, sys.argv[1], sys.argv[2:]))"
)


def test_two_processes_draw_other_patches_and_keep_equal_weights(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run([sys.executable, "-c", LAUNCH, "training_process", tmp_path], env=environment, check=True)
    leader, other = (dict(np.load(tmp_path / f"{rank}.npz")) for rank in (0, 1))
    assert not np.array_equal(leader["patches"], other["patches"])
    assert leader["steps"] == other["steps"] > 1
    for network in ("generator", "discriminator", "coarse"):
        assert np.array_equal(leader[network], other[network])
        assert not np.array_equal(leader[network], leader[f"{network} at first"])


def test_a_killed_team_resumes_and_listens_on_loopback_only(studies):
    save_vessels(studies, "angio1", 1)
    command = [*COMMAND, "train", studies, "--model", "vessel", "--minutes", "0.5", "--processes", "2"]
    checkpoint = studies / ".vessel_tumor/checkpoints/vessel.pt"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        wait_for(checkpoint.exists)
        members = psutil.Process(first.pid).children()
        addresses = {
            one.laddr.ip for process in (psutil.Process(first.pid), *members) for one in process.net_connections()
        }
        members[1].send_signal(signal.SIGKILL)
    assert (len(members), addresses) == (2, {"127.0.0.1"})
    assert first.returncode
    assert not any(member.is_running() for member in members)

    assert "Resumed an interrupted run" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
    (version,) = Workspace(studies, starters=None).versions.all(VESSEL)
    assert version.card.options["processes"] == 2
    assert not checkpoint.exists()


def test_two_processes_segment_what_one_does(run, studies, tmp_path):
    for number in range(1, 5):
        save_vessels(studies, f"angio{number}_tof", number)
    damaged = studies / "angio2_tof.nii.gz"
    damaged.write_bytes(damaged.read_bytes()[:5000])
    command = ["segment", studies, "--model", "vessel", "--output"]
    run(*command, tmp_path / "one", status=1)
    shared = subprocess.run([*COMMAND, *command, tmp_path / "two", "--processes", "2"], capture_output=True, text=True)
    assert shared.returncode == 1
    assert shared.stderr.count("Not segmented: angio2_tof") == 1
    cases = [json.loads(line)["case"] for line in shared.stdout.splitlines()]
    assert cases == [f"angio{number}_tof" for number in (1, 3, 4)]
    for case in cases:
        assert np.array_equal(*(voxels_of(tmp_path / folder / f"{case}.nii.gz") for folder in ("one", "two")))


def test_the_server_trains_and_drafts_with_two_processes(studies, tmp_path):
    for number in (1, 2, 3):
        save_vessels(studies, f"angio{number}_tof", number)
    with Server(studies, tmp_path / "client") as server:
        assert "at most" in server.request("POST", "/train/vessel", json={"processes": 10_000}).json()["detail"]
        server.client.train_start("vessel", {"minutes": 30, "processes": 2})
        wait_for(lambda: server.client.info()["train_stats"]["vessel"].get("steps"))
        team = psutil.Process(server.process.pid).children(recursive=True)
        assert len(team) == 3
        assert server.client.train_stop()["status"] == "STOPPED"
        wait_for(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in team))

        server.request(
            "POST", "/batch/infer/vessel", params={"images": "all"}, json={"processes": 2}
        ).raise_for_status()
        status = wait_for(lambda: (job := server.request("GET", "/batch/infer").json())["status"] != "RUNNING" and job)
        assert sorted(status["result"]["segmented"]) == [f"angio{number}_tof" for number in (1, 2, 3)], status
        assert len(list((server.studies / "labels/original").iterdir())) == 3


@pytest.mark.parametrize(
    ("arguments", "cause"), [(("--processes", 0), "processes"), (("--processes", 2), "no labelled")]
)
def test_a_team_that_cannot_work_is_refused_before_it_starts(run, studies, arguments, cause):
    assert cause in run("train", studies, "--model", "vessel", *arguments, status=1)
