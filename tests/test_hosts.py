"""Two real processes, joined over loopback."""

import json
import os
import signal
import socket
import subprocess
import time

import pytest

import vit_jax
from tests.helpers import ROOT, TINY, assert_close, rows, start
from vit_jax.storage.run import Run

LONG = (f"--config={TINY}", "--config.total_steps=1000", "--config.eval_every=0")


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def pair():
    """Starts two hosts with two devices each. `{}` in a word stands for the host's number."""
    started = []

    def both(*words):
        flags = [f"--coordinator=127.0.0.1:{_free_port()}", "--num-processes=2", "--process-id={}"]
        env = {**os.environ, "JAX_NUM_CPU_DEVICES": "2"}
        started.extend(start(*(w.format(n) for w in (*words, *flags)), env=env) for n in (0, 1))
        return started[-2:]

    yield both
    for process in started:
        process.kill()
        process.communicate()


def _ends(processes):
    logs = [process.communicate(timeout=180)[1] for process in processes]
    return [process.returncode for process in processes], logs


def _wait_for_a_checkpoint_after(step, workdir, processes):
    deadline = time.monotonic() + 180
    while max(Run(workdir).checkpoints.steps(), default=0) <= step:
        assert all(process.poll() is None for process in processes), _ends(processes)
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_two_hosts_train_as_one_does(pair, finished_run, tmp_path):
    statuses, logs = _ends(
        pair(f"--config={TINY}", "--config.sharding=fsdp", f"--workdir={tmp_path}")
    )
    assert statuses == [0, 0], logs
    assert "Test accuracy" in logs[0] and "accuracy" not in logs[1]
    for name in ("train_loss", "val_loss"):
        assert_close(*([row.get(name, 0) for row in rows(run)] for run in (tmp_path, finished_run)))
    ours, theirs = (Run(run).result() for run in (tmp_path, finished_run))
    assert (ours["devices"], ours["test_examples"]) == ("4 x cpu on 2 hosts", 37)
    assert ours["test_loss"] == pytest.approx(theirs["test_loss"], abs=1e-4)
    assert vit_jax.evaluate(tmp_path)["accuracy"] == ours["test_accuracy"]
    writers = {path.name for path in tmp_path.glob("checkpoints/12/params/ocdbt.process_*")}
    assert writers == {"ocdbt.process_0", "ocdbt.process_1"}


def test_a_signal_stops_all_and_a_death_hangs_none(pair, tmp_path, cli):
    command, run = (*LONG, f"--workdir={tmp_path}", "--config.checkpoint_every=50"), Run(tmp_path)
    processes = pair(*command)
    _wait_for_a_checkpoint_after(0, tmp_path, processes)
    processes[1].send_signal(signal.SIGTERM)
    statuses, logs = _ends(processes)
    saved = run.checkpoints.steps()[-1]
    assert statuses == [75, 75], logs
    assert all(f"saved at step {saved:,}." in log for log in logs)

    processes = pair(*command)
    _wait_for_a_checkpoint_after(saved, tmp_path, processes)
    processes[1].kill()
    statuses, logs = _ends(processes)
    assert statuses[0] != 0
    assert f"Resuming from step {saved:,}." in logs[0] and "Traceback" not in logs[0]

    status, _, log = cli(*command, "--config.checkpoint_every=0", "--config.progress_every=1000")
    assert status == 0 and "Resuming from step" in log
    steps = [row["step"] for row in rows(tmp_path)]
    assert steps == sorted(set(steps)) and steps[-1] == 1000


def test_hosts_without_a_shared_workdir_are_refused_together(pair, tmp_path):
    statuses, logs = _ends(pair(f"--config={TINY}", f"--workdir={tmp_path}/{{}}"))
    assert 0 not in statuses
    assert "Host 1" in logs[0] and "shared file system" in logs[0]


def test_the_local_launcher_starts_real_processes(tmp_path, launch_env):
    env = launch_env | {"VIT_JAX_PORT": str(_free_port()), "JAX_NUM_CPU_DEVICES": "1"}
    command = [
        ROOT / "launch/local.sh",
        "2",
        f"--config={TINY}:resnet",
        f"--workdir={tmp_path}/a b",
    ]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "a b/result.json").read_text())["devices"] == "2 x cpu on 2 hosts"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num-processes=2"], "need all of"),
        (["--coordinator=here", "--num-processes=2", "--process-id=0"], "HOST:PORT"),
        (["--coordinator=127.0.0.1:9", "--num-processes=2", "--process-id=2"], "below"),
    ],
)
def test_incomplete_flags_are_refused_without_looking_for_a_cluster(
    flags, message, cli, monkeypatch
):
    monkeypatch.setattr("jax.distributed.initialize", lambda *a, **k: pytest.fail("it connected"))
    status, _, error = cli(f"--config={TINY}", *flags)
    assert status == 1 and message in error


def test_detection_runs_only_when_asked(cli, monkeypatch):
    methods = []

    def stand_in(*args, cluster_detection_method, **options):
        methods.append(cluster_detection_method)
        raise ValueError("no cluster")

    monkeypatch.setattr("jax.distributed.initialize", stand_in)
    explicit = ["--coordinator=127.0.0.1:9", "--num-processes=2", "--process-id=0"]
    for flags in (explicit, ["--cluster=slurm"], ["--cluster=auto"]):
        assert "Cannot join" in cli(f"--config={TINY}", *flags)[2]
    assert methods == ["deactivate", "slurm", None]
