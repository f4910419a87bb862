import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from jaxemu import Space, campaign
from jaxemu.campaign.command import Command


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sim").write_text(
        '#!/bin/sh\n[ -e broken ] && [ "$1" = 2.0 ] && echo "out of memory" >&2 && exit 3\n'
        'echo "$1" >> log; printf "# x y\\n%s %s\\n" "$1" "$2" > "$3"\n'
    )
    (tmp_path / "sim").chmod(0o755)
    return tmp_path / "my runs; $(touch oops)"


def test_a_command_that_writes_a_table(space, theta, folder):
    (folder.parent / "broken").touch()
    with pytest.warns(campaign.FailedRunsWarning, match="run 2: .* status 3: out of memory"):
        results = campaign.run("./sim {a} {b} {output}.txt", space, theta, folder, workers=1)
    np.testing.assert_array_equal(results["y"][:, 0], np.delete(theta[:, 1], 2))


def test_a_command_runs_again_if_its_result_is_removed_but_not_if_the_driver_died(
    space, theta, folder, monkeypatch
):
    def runs_so_far():
        campaign.run("./sim {a} {b} {output}", space, theta, folder, workers=0)
        return len((folder.parent / "log").read_text().split())

    with monkeypatch.context() as dying, pytest.raises(SystemExit):
        dying.setattr("jaxemu.campaign.folder.Folder.record", lambda *_: sys.exit())
        runs_so_far()
    assert runs_so_far() == 6
    (folder / "runs/000004.npz").rename(folder / "runs/000004 (old).npz")
    assert runs_so_far() == 7
    np.testing.assert_array_equal(campaign.collect(folder)["x"][:, 0], theta[:, 0])


def test_a_strange_name_stays_text(folder):
    space = Space({"<b>x; rm": (0, 1)})
    results = campaign.run("echo {<b>x; rm:.2f} {run}", space, [[0.123], [1]], folder, workers=0)
    np.testing.assert_array_equal(results.theta, [[0.12], [1]])
    np.testing.assert_array_equal(results.y, [[0.12, 0], [1, 1]])
    assert json.loads((folder / "work/000000/params.json").read_text()) == {"<b>x; rm": 0.123}


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("./sim {a} {c}", "{c} is no parameter"),
        ("./sim {a}", "never receives b"),
        ("./sim {a} {b} > {output}", "No shell"),
        ("./missing {a} {b}", "missing or not executable"),
        ("./sim '{a} {b}", "quotation"),
        ("./sim {a:d} {b}", "format"),
        ("./sim {a} {b} --also={b:.1f}", "may use 0.26 or 0.3"),
        ("./sim {b:.1f} {params}", "may use 0.3 or 0.26"),
    ],
)
def test_a_bad_template_is_refused_at_once(space, theta, folder, template, message):
    with pytest.raises(ValueError, match=message):
        campaign.run(template, space, theta, folder)
    assert not folder.exists()


def test_a_job_array_is_run_without_a_driver_and_collected(space, theta, folder):
    def submit(jobs, runs):
        for run in runs:
            environment = os.environ | {"SLURM_ARRAY_TASK_ID": str(run)}
            subprocess.run([jobs.script], env=environment, cwd="/", check=False)

    (broken := folder.parent / "broken").touch()
    jobs = campaign.export("./sim {a} {b} {output}", space, theta, folder)
    assert jobs.indices == "0-5"
    submit(jobs, [0, 1, 2, 3, 0])
    with pytest.warns(campaign.FailedRunsWarning, match="3 of 6 .* 1 failed, 2 not run yet"):
        campaign.collect(folder)

    broken.unlink()
    jobs = campaign.export("./sim {a} {b} {output}", space, theta, folder)
    assert jobs.indices == "2,4-5"
    submit(jobs, jobs.runs)
    np.testing.assert_array_equal(campaign.collect(folder)["x"][:, 0], theta[:, 0])
    assert len((folder.parent / "log").read_text().split()) == 6
    assert not (folder.parent / "oops").exists()


def test_the_results_hold_the_values_that_the_program_got(space, theta, folder):
    first = campaign.run("echo {a} {b:+8.0e}", space, theta[:3], folder, workers=0)
    np.testing.assert_array_equal(first.theta, first.y)
    longer = np.vstack([first.theta, theta[3:]])
    results = campaign.run("echo {a} {b}", space, longer, folder, workers=0, accept_change=True)
    np.testing.assert_array_equal(results.theta, results.y)
    np.testing.assert_allclose(results.theta[:, 1], [0.1, 0.3, 0.4, 0.58, 0.74, 0.9])

    labelled = "sh -c 'echo {a} {b}; touch run_{b:.1f}'"
    np.testing.assert_array_equal(campaign.run(labelled, space, theta, "l", workers=0).theta, theta)
    with pytest.raises(ValueError, match="out of its ranges"):
        campaign.run("echo {a:.2f}", Space({"a": (0.0215, 0.0235)}), [[0.0216]], "narrow")
    with pytest.raises(ValueError, match=r"fixed at 0\.67, to 0\.7"):
        Command("echo {a} {h:.1f}", ["a"], {"h": 0.67})


def test_an_edited_program_is_refused(space, theta, folder):
    campaign.run("./sim {a} {b} {output}", space, theta[:2], folder, workers=0)
    (folder.parent / "sim").write_text('#!/bin/sh\necho 7 > "$3"\n')
    with pytest.raises(ValueError, match=r"differs: the file \./sim"):
        campaign.export("./sim {a} {b} {output}", space, theta, folder)
    assert campaign.collect(folder).pending == ()


# The first attempt writes half, and the rest only once the test has made the file `go`.
SLOW = """
echo $1 >> "$2"
if mkdir first 2>/dev/null; then
    while [ ! -e go ]; do sleep 0.02; done
fi
echo $1 >> "$2"
"""


@pytest.mark.parametrize("rival", ["the same job", "a driver", "another command"])
def test_a_job_that_is_still_running_spoils_no_other_attempt(folder, rival):
    space = Space({"a": (0, 10)})
    (folder.parent / "slow.sh").write_text(SLOW)
    template = "sh slow.sh {a} {output}"
    jobs = campaign.export(template, space, [[3]], folder)
    with subprocess.Popen([jobs.script, "0"]):
        try:
            while not (folder.parent / "first").exists():
                time.sleep(0.02)
            if rival == "the same job":
                subprocess.run([jobs.script, "0"], check=True)
            elif rival == "a driver":
                campaign.run(template, space, [[3]], folder, workers=0)
            else:
                campaign.export("sh slow.sh {a}e1 {output}", space, [[3]], folder)
        finally:
            (folder.parent / "go").touch()
    if rival == "another command":
        assert campaign.collect(folder).pending == (0,)
        subprocess.run([jobs.script, "0"], check=True)
    expected = 30 if rival == "another command" else 3
    assert campaign.collect(folder).y.tolist() == [[expected, expected]]


def test_files_from_the_users_own_jobs(space, theta, tmp_path):
    for run in range(1, 7):
        np.savetxt(tmp_path / f"y{run:02d}.txt", theta[run - 1])
    pattern = str(tmp_path / "y{run:02d}.txt")
    with pytest.raises(ValueError, match="count from 1"):
        campaign.gather(pattern, space, theta)
    (tmp_path / "y02.txt").unlink()
    (tmp_path / "y03.txt").write_text("")
    with pytest.warns(campaign.FailedRunsWarning, match="run 3: .* holds no rows"):
        results = campaign.gather(pattern, space, theta, runs=range(1, 7))
    assert results.pending == (2,)
    np.testing.assert_array_equal(results.y, results.theta)
