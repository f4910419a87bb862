"""What a column's name says: that it labels the runs, that it is a coordinate, and its unit."""

import re

_NUMBER = r"[ _-]?(id|no\.?|nr|num|number|index|idx|name|#)"
# In order of precedence. The last is the index of rows that pandas and R write unasked.
_LABELS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"run({_NUMBER})?",
        rf"id|name|label|(model|sim|simulation)({_NUMBER})?|(job|task|cosmo){_NUMBER}",
        r"index|row|#",
        r"(unnamed: 0(\.\d+)?)?",
    )
]
NAMED_INDEX = len(_LABELS) - 2
UNNAMED_INDEX = len(_LABELS) - 1

_SYMBOLS = "[xkzrlmts]|ell|theta|kh|rp"
_WORDS = (
    "a|nu|mu|chi|lambda|bin|edge|grid|centre|center|mass|radius|radii|redshift|time|angle|scale|"
    "separation|distance|frequency|frequencies|freq|wavenumber|wavelength|multipole|energy"
)
_QUALIFIERS = "eff|mean|mid|min|max|lo|hi|low|high|bin|out|val|vir|halo|star|[25]00[bcm]?"
_COORDINATE = re.compile(
    rf"((log|ln|lg)(10)?[ _(]?)?({_SYMBOLS}|{_WORDS})({_QUALIFIERS})?(e?s)?([^a-z\d].*)?"
)
_SYMBOL = re.compile(rf"({_SYMBOLS})([^a-z\d].*)?")
_WAVENUMBER = re.compile(rf"(k|kh|wavenumber)({_QUALIFIERS}|h?mpc)?s?([^a-z\d].*)?")
_REDSHIFT = re.compile(r"(z|redshift)(out)?s?")
_NOTES = re.compile(r"(note|comment|remark|description|status)s?")
_SEED = re.compile(r"(\w*_)?(seed|phase|reali[sz]ation)s?")
_LOGARITHM = re.compile(
    r"(log_?10|log|lg|ln)[ _]?(\((?P<inside>.+)\)|(?P<after>.+))", re.IGNORECASE
)
_ERROR = re.compile(r"err|sigma|std|noise|(?<![a-z])(var|variance|unc|uncertainty|cov)(?![a-z])")

# A unit follows its name in square brackets, or in round ones after a space: P(k) has none.
_WITH_UNIT = re.compile(r"(.+?)(\s*\[(?![\d,]+\]$).*|\s+\(.*|\([^()]*pc.*)")
_UNIT_WORD = re.compile(
    r"[kMG]?pc|M_?(sun|odot)|km|cm|kg|[kMG]?eV|[MG]?yr|deg|arcmin|arcsec|rad|sr|[kMG]?Hz|[mu]+K|erg"
)
_UNIT_REST = re.compile(r"(littleh|none|dimensionless|[hsmK\d\W])*")


def label_rank(name: str) -> int | None:
    """How likely a column of this name is to label the runs: 0 is surest, and None is never."""
    return next((rank for rank, form in enumerate(_LABELS) if form.fullmatch(name.strip())), None)


def is_coordinate(name: str) -> bool:
    return bool(_COORDINATE.fullmatch(_bare(name))) and not is_error(name)


def is_coordinate_symbol(name: str) -> bool:
    """Whether the name is one such as k or x, which no title would start with."""
    return bool(_SYMBOL.fullmatch(name.casefold()))


def is_wavenumber(name: str) -> bool:
    return bool(_WAVENUMBER.fullmatch(_bare(name))) and not is_error(name)


def is_redshift(name: str) -> bool:
    return bool(_REDSHIFT.fullmatch(_bare(name)))


def is_error(name: str) -> bool:
    return bool(_ERROR.search(_bare(name)))


def is_seed(name: str) -> bool:
    return bool(_SEED.fullmatch(_bare(name)))


def holds_notes(name: str) -> bool:
    """Whether a column of this name is for words, so that it lacks no numbers if it is empty."""
    return bool(_NOTES.fullmatch(_bare(name))) or label_rank(name) is not None


def without_logarithm(name: str) -> str:
    """P for a name such as log10_P or ln(P). Any other name stays as it is."""
    match = _LOGARITHM.fullmatch(name)
    return match["inside"] or match["after"] if match else name


def stem(name: str) -> str:
    """A name's leading letters, which P_lin shares with P_nl, and y1 with y2."""
    return re.split(r"[^a-z]", _bare(name))[0]


def name_and_unit(label: str) -> tuple[str, str]:
    """Split a label such as "k (h/Mpc)". The unit is empty if there is none."""
    match = _WITH_UNIT.fullmatch(label.strip())
    return (match[1], match[2].strip()) if match else (label.strip(), "")


def are_units(cells: list[str]) -> bool:
    """Whether the cells are units, with at least one that could not be a name."""
    sure = [cell.startswith("[") or bool(_UNIT_WORD.search(cell)) for cell in cells]
    possible = (
        cell.startswith(("[", "(")) or _UNIT_REST.fullmatch(_UNIT_WORD.sub("", cell))
        for cell in cells
    )
    return any(sure) and all(possible)


def _bare(name: str) -> str:
    """The name in lower case, without its unit or the HDF5 group that holds it."""
    bare = name_and_unit(name)[0].casefold()
    return re.sub(r"^.*/(?!h$|h?[^a-z]*mpc)", "", bare)
