import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from jaxemu import Space, campaign
from jaxemu.campaign import folder


def logging_simulator(log):
    def simulate(params):
        with open(log, "a") as file:
            print(int(params["a"]), file=file)
        return [params["a"], params["b"]]

    return simulate


def started(log):
    return sorted(map(int, log.read_text().split())) if log.exists() else []


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    raise TimeoutError


def test_each_kind_of_failure_costs_one_run(space, theta, tmp_path):
    def simulate(params):
        print("chatter on standard output")
        if params["a"] == 1:
            os.kill(os.getpid(), 9)
        returns = {2: None, 3: {"x": [np.nan, np.inf]}}
        return returns.get(params["a"], {"x": [1 / (params["a"] - 4), params["b"]]})

    with pytest.warns(campaign.FailedRunsWarning, match="2 of 6 runs finished, 4 failed"):
        results = campaign.run(simulate, space, theta, tmp_path, workers=2)
    for run, cause in {1: "signal 9", 2: "not None", 3: "x[1] is inf", 4: "ZeroDivision"}.items():
        assert cause in results.failed[run]
    np.testing.assert_array_equal(results.theta, theta[[0, 5]])
    np.testing.assert_array_equal(results["x"], [[-0.25, 0.1], [1, 0.9]])

    log = tmp_path / "log"
    fixed = logging_simulator(log)
    with pytest.raises(ValueError, match="accept_change=True"):
        campaign.run(fixed, space, theta, tmp_path, workers=0)
    with pytest.warns(campaign.FailedRunsWarning):
        campaign.run(fixed, space, theta, tmp_path, workers=0, retry=False, accept_change=True)
    assert started(log) == []
    assert not campaign.run(fixed, space, theta, tmp_path, workers=0).failed
    assert started(log) == [1, 2, 3, 4]


DRIVER = """
import os, signal, time, jaxemu

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

def simulate(params):
    if params["a"] == 3:
        with open("pid", "w") as file:
            print(os.getpid(), file=file)
        time.sleep(600)
    return [params["a"], params["b"]]

space = jaxemu.Space({"a": (0, 10), "b": (0, 1)})
jaxemu.campaign.run(simulate, space, %s, "runs", workers=1)
"""


@pytest.mark.parametrize("stop", ["kill", "terminate", "Ctrl-C"])
def test_a_stopped_campaign_resumes_without_repeating_or_losing_a_run(space, theta, tmp_path, stop):
    (tmp_path / "driver.py").write_text(DRIVER % theta.tolist())
    pid = tmp_path / "pid"
    with subprocess.Popen([sys.executable, "driver.py"], cwd=tmp_path, process_group=0) as driver:
        try:
            wait_until(lambda: pid.exists() and pid.read_text().endswith("\n"))
            worker = psutil.Process(int(pid.read_text()))
        finally:
            if stop == "kill":
                driver.kill()
            elif stop == "terminate":
                driver.terminate()
            else:  # a terminal signals the whole group
                os.killpg(driver.pid, signal.SIGINT)
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert campaign.collect(tmp_path / "runs").pending == (3, 4, 5)

    log = tmp_path / "log"
    simulate = logging_simulator(log)
    results = campaign.run(simulate, space, theta, tmp_path / "runs", workers=1, accept_change=True)
    assert started(log) == [3, 4, 5]
    np.testing.assert_array_equal(results.y, theta)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_result_outlives_a_full_disk(space, theta, tmp_path, monkeypatch, workers):
    def save(arrays, path, write=folder._save):
        if path == tmp_path / "runs" / "000002.npz":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(arrays, path)

    simulate = logging_simulator(tmp_path / "log")
    monkeypatch.setattr("jaxemu.core.atomic.SPARE_PLACES", (tmp_path / "absent", tmp_path))
    with monkeypatch.context() as full, pytest.raises(OSError, match="No space left") as raised:
        full.setattr(folder, "_save", save)
        campaign.run(simulate, space, theta, tmp_path, workers=workers)
    shutil.move(re.search("kept as (.*):", str(raised.value))[1], tmp_path / "runs")
    results = campaign.run(simulate, space, theta, tmp_path, workers=0)
    assert started(tmp_path / "log") == list(range(6))
    np.testing.assert_array_equal(results.y, theta)


def test_dask_survives_a_worker_killed_midway(space, theta, tmp_path):
    from distributed import Client, LocalCluster

    log, marker = tmp_path / "log", tmp_path / "killed"
    record = logging_simulator(log)

    def simulate(params):
        if params["a"] == 3 and not marker.exists():
            marker.touch()
            time.sleep(1)  # lets the driver fetch what this worker finished before
            os.kill(os.getpid(), 9)
        return record(params)

    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        address = cluster.scheduler_address
        campaign.run(simulate, space, theta[:5], tmp_path / "runs", scheduler=address)
        with Client(cluster) as client:
            results = campaign.run(simulate, space, theta, tmp_path / "runs", scheduler=client)
            assert client.status == "running"
    assert marker.exists()
    assert started(log) == list(range(6))
    np.testing.assert_array_equal(results.y, theta)


def test_dask_warns_of_threads_and_keeps_every_finished_run_on_ctrl_c(
    space, theta, tmp_path, monkeypatch
):
    import distributed

    def interrupt_once_all_have_ended(futures, loop):
        distributed.wait(futures)
        raise KeyboardInterrupt

    monkeypatch.setattr(distributed, "as_completed", interrupt_once_all_have_ended)
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    options |= {"protocol": "tcp", "processes": False, "n_workers": 1, "threads_per_worker": 2}
    with (
        distributed.Client(**options) as client,
        pytest.warns(UserWarning, match="thread-safe"),
        pytest.raises(KeyboardInterrupt),
    ):
        campaign.run(lambda p: [p["a"], p["b"]], space, theta, tmp_path / "runs", scheduler=client)
    np.testing.assert_array_equal(campaign.collect(tmp_path / "runs").y, theta)


def test_dask_takes_a_large_simulator_and_stops_a_hung_run(space, theta, tmp_path):
    from distributed import Client

    table = np.linspace(0, 1, 50_000)

    def simulate(params):
        time.sleep(600 if params["a"] == 1 else 0)
        return params["b"] * table[-3:]

    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    options |= {"protocol": "tcp", "processes": False, "n_workers": 1, "threads_per_worker": 1}
    with Client(**options) as client:
        results = campaign.run(simulate, space, theta[2:], tmp_path / "large", scheduler=client)
        np.testing.assert_array_equal(results.y, theta[2:, 1:] * table[-3:])
        for name, hanging in {"function": simulate, "command": "sleep {run}00"}.items():
            with pytest.warns(campaign.FailedRunsWarning, match="run 1: .* time limit of 0.5 s"):
                campaign.run(
                    hanging, space, theta[:2], tmp_path / name, scheduler=client, timeout=0.5
                )


def test_a_hung_function_costs_one_run_and_leaves_no_child(space, theta, tmp_path):
    def simulate(params):
        if params["a"] == 1:
            (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
        return params["b"]

    with pytest.warns(campaign.FailedRunsWarning, match="run 1: .* time limit of 0.5 s"):
        results = campaign.run(simulate, space, theta, tmp_path, workers=1, timeout=0.5)
    np.testing.assert_array_equal(results.y, np.delete(theta[:, 1], 1))
    child = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.filterwarnings("ignore:.*converting a masked element")
def test_a_run_with_missing_values_is_kept_unless_it_has_no_value(space, theta, tmp_path):
    from astropy.utils.masked import Masked

    holed = np.ma.masked_equal([1, -999], -999)
    returns = [
        holed,
        {"x": holed},
        [np.ones(2), holed],
        [1.0, np.ma.masked],
        Masked([1.0, 2.0], mask=[True, False]),
        {"k": [1, 2], "P": np.ma.masked_invalid([np.nan, np.inf])},
    ]
    with pytest.warns(campaign.FailedRunsWarning):
        results = campaign.run(lambda p: returns[int(p["a"])], space, theta, tmp_path, workers=0)
    gap = [1, np.nan]
    np.testing.assert_equal(results.outputs, (gap, {"x": gap}, [[1, 1], gap], gap, [np.nan, 2]))
    assert results.failed == {5: "every value of P is missing"}


def test_a_second_driver_in_the_same_process_is_refused(space, theta, tmp_path):
    def simulate(params):
        return campaign.export("echo {a} {b}", space, theta, tmp_path)

    with pytest.warns(campaign.FailedRunsWarning, match="already running"):
        campaign.run(simulate, space, theta[:1], tmp_path, workers=0)


def test_a_design_may_grow_but_not_change(space, theta, tmp_path):
    log = tmp_path / "log"
    simulate = logging_simulator(log)
    campaign.run(simulate, space, theta[:4], tmp_path, workers=0)
    swapped = Space({"b": (0, 1), "a": (0, 10)})
    results = campaign.run(simulate, swapped, theta[:, ::-1], tmp_path, workers=0)
    assert started(log) == list(range(6))
    assert results.names == ("b", "a")
    np.testing.assert_array_equal(results.theta, theta[:, ::-1])
    with pytest.raises(ValueError, match=r"Run 0 .* has other parameters"):
        campaign.run(simulate, space, theta[::-1], tmp_path, workers=0)
    with pytest.raises(ValueError, match="varies"):
        campaign.run(simulate, Space({"a": (0, 10)}), theta[:, :1], tmp_path, workers=0)


def test_outputs_of_unequal_shape(space, theta, tmp_path):
    results = campaign.run(lambda p: np.ones(2 + (p["a"] == 4)), space, theta, tmp_path, workers=0)
    assert [len(y) for y in results.each()] == [2, 2, 2, 2, 3, 2]
    with pytest.raises(ValueError, match=r"Run 4 has shape \(3,\)"):
        _ = results.y


def test_bad_input_is_refused_before_anything_runs(space, theta, tmp_path):
    lock = threading.Lock()
    with pytest.raises(ValueError, match="outside the range"):
        campaign.run(len, space, theta + 1, tmp_path)
    with pytest.raises(ValueError, match="positive number of seconds"):
        campaign.run(len, space, theta, tmp_path, timeout=0)
    with pytest.raises(ValueError, match="timeout needs a worker"):
        campaign.run(len, space, theta, tmp_path, timeout=1, workers=0)
    with pytest.raises(ValueError, match="not a campaign"):
        campaign.collect(tmp_path)
    with pytest.raises(ValueError, match="workers=0"):
        campaign.run(lambda _: lock.locked(), space, theta, tmp_path)
