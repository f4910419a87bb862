import gzip
from itertools import pairwise

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import quad

from jaxemu.cosmo import read_two_point
from jaxemu.cosmo.probes.angular_bins import edges_around

EDGES = np.geomspace(2.0, 200.0, 5)
PAIRS = [(1, 1), (1, 2), (1, 3), (2, 2), (2, 3), (3, 3)]
# Every point's value is its place in the complete vector, and the covariance encodes both places.
PLACES = np.arange(48)


def covariance_of(places):
    return 1.0 + np.add.outer(places, places) + np.multiply.outer(places, places)


def survey(rows=PLACES, unit=("arcmin", 1.0), limits=False, swap=False):
    tables, order, header = [], [], {"COVDATA": True}
    # As in a 3x2pt file, another statistic comes first; xi_minus precedes xi_plus.
    for i, (name, quantity) in enumerate([("wtheta", "GPR"), ("xim", "G-R"), ("xip", "G+R")]):
        places = [PLACES[:5] + 100, rows[rows >= 24], rows[rows < 24]][i]
        bins, angle = np.array(PAIRS)[places // 4 % 6].T, places % 4
        table = Table({"BIN1": bins[int(swap)], "BIN2": bins[1 - swap], "VALUE": 1.0 * places})
        low, high = EDGES[angle] * unit[1], EDGES[angle + 1] * unit[1]
        table["ANG"] = (low + high) / 2 if limits else np.sqrt(low * high)
        if limits:
            table["ANGLEMIN"], table["ANGLEMAX"] = low, high
        table.meta = {"2PTDATA": True, "EXTNAME": name, "QUANT1": quantity, "QUANT2": quantity}
        table.meta |= {"KERNEL_1": "nz_source", "KERNEL_2": "nz_source"}
        header |= {f"STRT_{i}": len(order), f"NAME_{i}": name}
        tables.append(fits.table_to_hdu(table))
        tables[-1].columns.change_unit("ANG", unit[0])
        order += list(places)
    z = np.linspace(0.05, 2, 20)
    nz = Table({"Z_MID": z} | {f"BIN{i}": z**i for i in (1, 2, 3)}, meta={"EXTNAME": "nz_source"})
    image = fits.ImageHDU(covariance_of(np.array(order)), fits.Header(header), "COVMAT")
    return fits.HDUList([fits.PrimaryHDU(), image, *tables, fits.table_to_hdu(nz)])


def read(extensions, folder, **options):
    extensions.writeto(folder / "survey.fits", overwrite=True)
    return read_two_point(folder / "survey.fits", **options)


@given(
    rows=st.permutations(range(48)),
    count=st.integers(40, 48),
    unit=st.sampled_from([("arcmin", 1.0), ("degrees", 1 / 60), ("rad", np.pi / 10800)]),
    limits=st.booleans(),
    swap=st.booleans(),
)
def test_any_order_unit_and_subset_gives_the_same_points(
    tmp_path_factory, rows, count, unit, limits, swap
):
    rows = np.array(rows[:count])
    points = read(survey(rows, unit, limits, swap), tmp_path_factory.mktemp("fits"))
    np.testing.assert_array_equal(points.index, np.sort(rows))
    np.testing.assert_array_equal(points.data, points.index)
    np.testing.assert_array_equal(points.covariance, covariance_of(points.index))
    np.testing.assert_allclose(points.edges_arcmin, EDGES)
    np.testing.assert_allclose(points.nz[2], points.z**3)


def test_cut_keeps_the_matching_covariance(tmp_path):
    points = read(survey(), tmp_path).cut(xi_plus=(None, 100), xi_minus=(20, None))
    expected = PLACES[np.where(PLACES < 24, PLACES % 4 < 3, PLACES % 4 > 1)]
    np.testing.assert_array_equal(points.index, expected)
    np.testing.assert_array_equal(points.covariance, covariance_of(expected))
    with pytest.raises(ValueError, match="no point"):
        points.cut((500, None), (500, None))
    with pytest.raises(ValueError, match="smallest, largest"):
        points.cut(xi_minus=4)


def test_mean_separations_need_the_edges(tmp_path):
    extensions = survey()
    extensions["xip"].data["ANG"] *= np.linspace(1, 1.05, 24)
    with pytest.raises(ValueError, match="Pass edges_arcmin"):
        read(extensions, tmp_path)
    np.testing.assert_array_equal(read(extensions, tmp_path, edges_arcmin=EDGES).data, PLACES)
    with pytest.raises(ValueError, match="beyond edges_arcmin"):
        read(extensions, tmp_path, edges_arcmin=EDGES[:-1])


def mean_angles(edges, survey_size=np.inf, logarithmic=False):
    """The mean over each bin's pairs, of which a finite survey loses the wider ones."""

    def moment(function, low, high):
        return quad(lambda angle: function(angle) * angle * np.exp(-angle / survey_size), low, high)

    of, back = (np.log, np.exp) if logarithmic else (float, float)
    limits = pairwise(edges)
    return np.array([back(moment(of, *own)[0] / moment(np.sign, *own)[0]) for own in limits])


READINGS = [
    lambda edges: np.sqrt(edges[1:] * edges[:-1]),
    lambda edges: (edges[1:] + edges[:-1]) / 2,
    mean_angles,
    lambda edges: mean_angles(edges, logarithmic=True),
]


@pytest.mark.parametrize("reading", READINGS)
def test_round_edges_tell_which_centre_a_file_gives(reading):
    for edges in np.geomspace(0.5, 300, 10), np.geomspace(2.5, 250, 21):
        np.testing.assert_allclose(edges_around(np.tile(reading(edges).round(4), 6)), edges)
    with pytest.raises(ValueError, match=r"could be any centre.*Pass edges_arcmin"):
        edges_around(np.tile(reading(np.geomspace(np.e, 100 * np.pi, 10)), 6))


@pytest.mark.parametrize(
    ("low", "high", "bins", "logarithmic"),
    [(np.e, 100 * np.pi, 18, False), (0.5, 300, 9, False), (0.5, 300, 9, True)],
)
def test_measured_means_give_their_edges(low, high, bins, logarithmic):
    edges = np.geomspace(low, high, bins + 1)
    scatter = np.random.default_rng(0).normal(1, 1e-4, (10, bins))
    angles = mean_angles(edges, 600.0, logarithmic) * scatter
    np.testing.assert_allclose(edges_around(angles.ravel()), edges, rtol=1e-3)


@pytest.mark.reference
def test_the_published_edges_of_hsc_and_des_follow_from_their_angles(reference):
    def angles(name, *tables):
        path = reference / "shear_surveys" / name
        return np.concatenate([fits.getdata(path, table)["ANG"] for table in tables])

    hsc = edges_around(angles("hsc_y3_real.fits", "xi_plus", "xi_minus"))
    np.testing.assert_allclose(hsc[[3, 8, 10, 15]], [7.13, 31.28, 56.52, 247.75], rtol=3e-3)
    des = edges_around(angles("des_y3_and_kids_1000.fits", "xip", "xim"))
    np.testing.assert_allclose(des, np.geomspace(2.5, 250, 21))
    with pytest.raises(ValueError, match="Pass edges_arcmin"):
        read_two_point(reference / "shear_surveys" / "cfhtlens_heymans13.fits")


def test_compressed_and_without_covariance(tmp_path):
    extensions = survey()
    del extensions["COVMAT"]
    with gzip.open(tmp_path / "survey.fits.gz", "wb") as file:
        extensions.writeto(file)
    points = read_two_point(tmp_path / "survey.fits.gz")
    np.testing.assert_array_equal(points.data, PLACES)
    assert points.covariance is None and points.sigma_e is None


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: f.pop("nz_source"), "NZ_SOURCE.* is missing"),
        (lambda f: (f.pop("xip"), f.pop("xim")), r"no xi_plus.*wtheta \(GPR\)"),
        (lambda f: f["xip"].data["VALUE"].put(3, np.nan), "VALUE in xip is not finite in row 4"),
        (lambda f: f["xip"].data["BIN1"].put(0, 0), "count from 1 to 3"),
        (lambda f: f["xip"].data["BIN2"].put(0, 2), "bins 1 and 2 has two values"),
        (lambda f: f["xip"].columns.del_col("VALUE"), "no column VALUE"),
        (lambda f: f["xip"].columns.change_unit("ANG", ""), "no unit"),
        (lambda f: f["xip"].columns.change_unit("ANG", "Mpc"), "Mpc"),
        (lambda f: f["xip"].header.remove("KERNEL_1"), "KERNEL_1"),
        (lambda f: f["COVMAT"].data[10].put(20, 0), "not symmetric"),
        (lambda f: f["COVMAT"].data[10].put(20, np.inf), "must be finite"),
        (lambda f: f["COVMAT"].header.set("STRT_2", 30), "xim has 24 rows.* 25"),
        (lambda f: f["COVMAT"].header.set("NAME_2", "other"), "no block named xip"),
    ],
)
def test_a_damaged_survey_is_refused_by_cause(tmp_path, damage, message):
    extensions = survey()
    damage(extensions)
    with pytest.raises(ValueError, match=f"(?i){message}"):
        read(extensions, tmp_path)


def test_what_is_not_a_whole_fits_file_is_refused(tmp_path):
    survey().writeto(tmp_path / "whole.fits")
    (tmp_path / "short.fits").write_bytes((tmp_path / "whole.fits").read_bytes()[:10_000])
    (tmp_path / "page.fits").write_text("<html>Not found</html>")
    (tmp_path / "empty.fits").touch()
    for name in "short", "page", "empty", "absent":
        with pytest.raises(ValueError, match=f"{name}.fits cannot be read"):
            read_two_point(tmp_path / f"{name}.fits")


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")
@given(card=st.integers(0, 10**6), column=st.integers(0, 30), byte=st.sampled_from(b" 9'x\xff"))
@settings(max_examples=100)
def test_a_damaged_header_is_read_or_refused(tmp_path_factory, card, column, byte):
    path = tmp_path_factory.mktemp("fits") / "survey.fits"
    survey().writeto(path)
    content = bytearray(path.read_bytes())
    cards = [i for i in range(0, len(content), 80) if content[i + 8 : i + 10] == b"= "]
    content[cards[card % len(cards)] + column] = byte
    path.write_bytes(content)
    try:
        points = read_two_point(path)
    except ValueError as error:
        assert "survey.fits" in str(error)
    else:
        np.testing.assert_array_equal(points.data, points.index)


@pytest.mark.reference
def test_kids_1000(reference):
    path = reference / "kids1000" / "xipm_KIDS1000.fits"
    kids = read_two_point(path)
    np.testing.assert_allclose(kids.edges_arcmin, np.geomspace(0.5, 300, 10), rtol=1e-6)
    np.testing.assert_array_equal(kids.data[135:], fits.getdata(path, "xiM")["VALUE"])
    published = fits.getdata(path, "COVMAT")
    np.testing.assert_array_equal(kids.covariance, (published + published.T) / 2)
    assert kids.nz.shape == (5, 119) and kids.sigma_e[0] == 0.2696216
    assert len(kids.cut(xi_minus=(4, None)).data) == 225
