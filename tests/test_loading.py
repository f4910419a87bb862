import errno
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxemu
from jaxemu.core import archive

DATA = Path(__file__).parent / "data"
VERSION_1 = json.loads((DATA / "expected-v1.json").read_text())


@pytest.fixture(scope="module")
def saved(toy_emulator, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.npz"
    toy_emulator.save(path)
    return path


def rewritten(saved, path, drop=None, **changes):
    arrays = {name: array for name, array in np.load(saved).items() if name != drop}
    header = json.loads(str(arrays["header"])) | changes
    np.savez(path, **arrays | {"header": json.dumps(header)})
    return path


def test_a_model_comes_back_whole_and_in_its_own_units(toy_emulator, toy, saved):
    loaded = jaxemu.load(saved)
    jax.tree.map(np.testing.assert_array_equal, loaded, toy_emulator)
    np.testing.assert_allclose(loaded(toy.theta), toy.run(toy.theta), rtol=5e-3)


@pytest.mark.parametrize("kind", VERSION_1)
def test_version_1_files_open_and_predict_what_they_did(kind):
    model = jaxemu.load(DATA / f"{kind}-v1.npz")
    arguments, value, std = VERSION_1[kind].values()
    np.testing.assert_allclose(model(*arguments), value, rtol=1e-4)
    np.testing.assert_allclose(model.predict(*arguments).std, std, rtol=1e-2)


def test_a_version_1_emulator_is_validated_and_saved_again_whole(tmp_path):
    old = jaxemu.load(DATA / "emulator-v1.npz")
    assert jaxemu.analysis.leave_one_out(old).rms > 0
    old.save(tmp_path / "again.npz")
    jax.tree.map(np.testing.assert_array_equal, jaxemu.load(tmp_path / "again.npz"), old)


def test_a_field_that_the_reader_does_not_know_is_refused(saved, tmp_path):
    def with_field(source, name):
        model = json.loads(str(np.load(source)["header"]))["model"]
        model["fields"][name] = 1
        return rewritten(source, tmp_path / "more.npz", model=model)

    with pytest.raises(ValueError, match="unknown field 'offset'"):
        jaxemu.load(with_field(saved, "offset"))
    assert jaxemu.load(with_field(DATA / "emulator-v1.npz", "shared_emulators")).shape == (6,)


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_a_damaged_file_is_refused_or_unharmed(toy_emulator, saved, place, flip):
    content = bytearray(saved.read_bytes())
    index = int(place * len(content))
    content[index] ^= flip
    path = saved.with_name("damaged.npz")
    path.write_bytes(content[:index])
    with pytest.raises(ValueError, match="cut short"):
        jaxemu.load(path)
    path.write_bytes(content)
    try:
        loaded = jaxemu.load(path)
    except archive.ModelFileError:
        return
    jax.tree.map(np.testing.assert_array_equal, loaded, toy_emulator)


def test_each_kind_of_wrong_file_is_named(saved, tmp_path, monkeypatch):
    (tmp_path / "text.npz").write_text("omega_m,h\n")
    np.savez(tmp_path / "arrays.npz", x=np.ones(3))
    np.savez(tmp_path / "pickled.npz", header=np.array({"format": "jaxemu"}))
    for path, message in [
        (tmp_path / "text.npz", "not a jaxemu model"),
        (tmp_path / "arrays.npz", "not a jaxemu model"),
        (tmp_path / "pickled.npz", "not a jaxemu model"),
        (tmp_path, "Cannot read"),
        ("mira_titan", "No file mira_titan. The shipped models are .*mira-titan"),
        (rewritten(saved, tmp_path / "new.npz", version=3), "format version 3, newer"),
        (rewritten(saved, tmp_path / "kind.npz", kind="os.system"), "unknown kind"),
        (rewritten(saved, tmp_path / "part.npz", drop="model.theta"), "model.theta is missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxemu.load(path)
    monkeypatch.setattr(archive, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="too large"):
        jaxemu.load(saved)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_whole(toy_emulator, tmp_path, monkeypatch, failure):
    path = tmp_path / "model"
    toy_emulator.save(path)
    before = path.read_bytes()

    def fail(file, *_, **__):
        file.write(b"half")
        raise failure

    monkeypatch.setattr(np.lib.format, "write_array", fail)
    with pytest.raises(type(failure)):
        toy_emulator.save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_first_use_needs_no_network_no_heavy_import_and_changes_no_setting():
    program = """
import socket, sys, jax
socket.socket = None
before = dict(jax.config.values)
import jaxemu
pk = jaxemu.load("mira-titan")
assert pk(pk.space.sample(1), 0.1, 0.0) > 0 and jaxemu.load("camb").has_linear
assert before.items() <= jax.config.values.items()
heavy = "optax numpyro blackjax astropy h5py matplotlib jinja2 typer rich camb pyccl".split()
assert not set(heavy) & set(sys.modules), set(heavy) & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
