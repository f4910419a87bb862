import os
import signal
import time

import pytest

from jaxemu.core.atomic import save_or_rescue


def test_ctrl_c_waits_for_the_save(tmp_path):
    def save(path):
        time.sleep(0.2)  # lets the main thread begin to wait
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)
        path.write_text("result")

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            save_or_rescue(save, tmp_path / "file")
    finally:
        signal.signal(signal.SIGINT, before)
    assert (tmp_path / "file").read_text() == "result"


def test_a_result_that_fits_nowhere_says_so_and_leaves_nothing(tmp_path, monkeypatch):
    def save(path):
        raise OSError("quota exceeded")

    monkeypatch.setattr("jaxemu.core.atomic.SPARE_PLACES", (tmp_path,))
    with pytest.raises(OSError, match=r"file cannot be written: quota exceeded\. The temporary"):
        save_or_rescue(save, tmp_path / "file")
    assert not list(tmp_path.iterdir())
