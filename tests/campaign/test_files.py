"""`gather` shares its checks with `jaxemu fit`, whose tests in tests/cli go further."""

import subprocess
import sys

import numpy as np
import pytest

from jaxemu import Space, campaign

pytestmark = pytest.mark.filterwarnings("error")

SPACE = Space({"a": (1, 2), "b": (3, 5)})
THETA = SPACE.sample(12)
X = np.geomspace(1, 10, 5)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(rows, first=0, header="x y", grid=lambda a: X):
    for row in rows:
        a, b = THETA[row]
        np.savetxt(f"{row + first}.txt", np.c_[grid(a), a + b / X], header=header)


def test_files_that_count_from_one_and_lack_the_last_run_need_their_numbers():
    write(range(11), first=1)
    with pytest.raises(ValueError, match="numbered in two ways"):
        campaign.gather("{run}.txt", SPACE, THETA)
    results = campaign.gather("{run}.txt", SPACE, THETA, runs=range(1, 13))
    np.testing.assert_allclose(results["y"][:, 0], results.theta.sum(axis=1))


def test_files_that_count_from_zero_may_lack_the_first_run():
    write(range(1, 12))
    assert campaign.gather("{run}.txt", SPACE, THETA).pending == (0,)


def test_more_files_than_rows_need_their_numbers():
    write(range(12))
    with pytest.raises(ValueError, match=r"4\.txt, which is no run"):
        campaign.gather("{run}.txt", SPACE, THETA[8:])
    assert len(campaign.gather("{run}.txt", SPACE, THETA[8:], runs=range(8, 12)).runs) == 4
    assert len(campaign.gather("{run}.txt", SPACE, THETA[:4], runs=range(4)).runs) == 4


def test_parameters_in_the_files_must_be_the_designs():
    for run, (a, b) in enumerate(THETA[::-1]):
        np.savez(f"{run}.npz", a=a, y=[a, b])
    with pytest.raises(ValueError, match="disagree about a"):
        campaign.gather("{run}.npz", SPACE, THETA)


@pytest.mark.parametrize(("header", "name"), [("k P", "k"), ("", "first columns")])
def test_different_grids_give_a_warning_and_a_common_one_does_not(header, name):
    write(range(12), header=header)
    campaign.gather("{run}.txt", SPACE, THETA)
    write(range(12), header=header, grid=lambda a: a * X)
    with pytest.warns(UserWarning, match=f"Runs 0 and 1 have different {name}"):
        assert len(campaign.gather("{run}.txt", SPACE, THETA).runs) == 12


def test_a_worker_starts_without_importing_jax():
    code = "import sys, jaxemu.campaign.worker; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
