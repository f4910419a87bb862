import numpy as np

from jaxemu.tables.write import text_rows


def test_float32_of_every_size_comes_back_bit_for_bit():
    anything = np.random.default_rng(0).integers(2**32, size=50_000, dtype=np.uint32).view("f4")
    tens = np.float32(10.0 ** np.arange(-45, 39))
    edges = [tens, np.nextafter(tens, 0), np.nextafter(tens, np.inf), [-0.0, np.finfo("f4").max]]
    edges.append(np.uint32([0x15AE43FD]).view("f4"))  # its shortest form, 7.038531e-26, fails
    values = np.concatenate([*edges, anything[np.isfinite(anything)]], dtype="f4")[:49_000]
    text = "".join(text_rows([values.reshape(-1, 7)], " "))
    assert np.loadtxt(text.splitlines(), "f4").tobytes() == values.tobytes()


def test_float64_of_every_size_comes_back_bit_for_bit():
    anything = np.random.default_rng(0).integers(2**64, size=300_000, dtype=np.uint64).view("f8")
    edges = [-0.0, np.inf, -np.inf, np.nan, 5e-324, np.finfo("f8").max]
    values = np.r_[edges, anything[np.isfinite(anything)]][:280_000].reshape(7, -1).T
    text = "".join(text_rows([values[:, 0], values[:, 1:]], ","))
    assert np.loadtxt(text.splitlines(), delimiter=",").tobytes() == values.tobytes()


def test_each_column_keeps_its_own_precision():
    columns = [np.array([2**60 + 1]), np.array([0.1]), np.float32([[-1250, 0.1]])]
    columns += [np.float32([[np.nan, 1]])]
    expected = "1152921504606846977,0.1,-1.25000000e+03,1.00000001e-01,nan,1.00000000e+00\n"
    assert list(text_rows(columns, ",")) == [expected]
