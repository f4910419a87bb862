import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from jaxemu import campaign
from jaxemu.cli import main

# While the file `hang` exists, a grandchild of the command writes a line and then waits.
WRAPPER = """
echo $1 >> "$2"
if [ -e hang ]; then
    sh -c 'trap "" TERM; echo $$ > pid.new; mv pid.new pid; exec sleep 600' | cat
fi
"""
HANGING = "run ranges.toml one.csv --command 'sh wrapper.sh {a} {output}'"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ranges.toml").write_text("a = [1, 2]\n")
    Path("one.csv").write_text("a\n1.5\n")
    Path("two.csv").write_text("a\n1.5\n1.75\n")
    Path("wrapper.sh").write_text(WRAPPER)


def jaxemu(line):
    return main(shlex.split(line))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def grandchild_has_ended():
    try:
        return psutil.Process(int(Path("pid").read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGTERM, 1), (signal.SIGKILL, 0)])
def test_a_driver_has_the_folder_alone_and_takes_its_programs_with_it(capsys, number, workers):
    Path("hang").touch()
    line = f"{HANGING} --workers {workers}"
    with subprocess.Popen([sys.executable, "-m", "jaxemu", *shlex.split(line)]) as driver:
        try:
            wait_until(Path("pid").exists)
            Path("hang").unlink()
            assert jaxemu(line) == 1
            assert f"already running, in process {driver.pid}" in capsys.readouterr().err
            assert campaign.collect("runs").pending == (0,)
        finally:
            driver.send_signal(number)
    assert driver.returncode == -number
    assert jaxemu(line) == 0
    assert campaign.collect("runs").y.tolist() == [[1.5]]
    wait_until(grandchild_has_ended)


def test_a_hung_command_fails_at_its_time_limit(capsys):
    Path("hang").touch()
    assert jaxemu(f"{HANGING} --workers 1 --timeout 0.5") == 1
    assert "time limit of 0.5 s" in capsys.readouterr().err
    wait_until(grandchild_has_ended)


def test_another_command_is_refused_until_the_change_is_accepted(capsys):
    assert jaxemu("run ranges.toml one.csv --workers 0 --command 'echo {a}'") == 0
    other = "run ranges.toml two.csv --workers 0 --command 'echo {a}0'"
    assert jaxemu(other) == 1
    assert "differs: the command" in capsys.readouterr().err
    assert campaign.collect("runs").pending == ()
    assert jaxemu(f"{other} --accept-change") == 0
    assert jaxemu(other) == 0
    assert campaign.collect("runs").y.tolist() == [[1.5], [1.75]]


def test_a_folder_from_the_first_release_resumes_and_then_knows_its_simulator():
    """Run 0 has finished, 1 failed, 2 is a job that ended, 3 one that was killed, 4 not begun."""
    shutil.copytree(Path(__file__).parents[1] / "data" / "campaign-v1", "runs")
    Path("five.csv").write_text("a\n1\n1.25\n1.5\n1.75\n2\n")
    Path("sim.sh").write_text('echo $1 >> calls; echo $1 $2 >> "$3"')
    line = "run runs/ranges.toml five.csv --workers 0 --command 'sh sim.sh {a} {h} {output}'"
    assert jaxemu(line) == 0
    assert Path("calls").read_text().split() == ["1.25", "1.75", "2.0"]
    assert campaign.collect("runs").y.tolist() == [[a, 0.7] for a in (1, 1.25, 1.5, 1.75, 2)]
    assert jaxemu(line.replace("{h}", "0.8")) == 1
