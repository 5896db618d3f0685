"""Find and read ChestX-ray14's label table, which gives each image's findings and patient."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.formats.tables import Table, find_column, plain_name, read_table, row_error
from gpubench.datasets.locate import CSV, TAR, candidate_folders, entries, missing
from gpubench.errors import DataError, unknown_name

NAME = "chestxray"
FINDINGS = (
    *("Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Effusion", "Emphysema", "Fibrosis"),
    *("Hernia", "Infiltration", "Mass", "Nodule", "Pleural_Thickening", "Pneumonia", "Pneumothorax"),
)
FULL_IMAGES = 112_120
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
NIH_KEY = re.compile(r"(\d{8})_\d{3}", re.ASCII)  # the patient, then the visit
_NO_FINDING = "No Finding"
_USUAL_TABLES = ("data_entry_2017_v2020", "data_entry_2017", "sample_labels")  # the newest first
_TABLE_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".txt")


@dataclass(frozen=True)
class Labels:
    """One entry per image, in order of patient and then of name."""

    names: list[str]  # as the table spells them
    keys: list[str]  # see image_key
    patients: np.ndarray  # int64 [n]
    findings: np.ndarray  # uint8 [n, 14]

    def take(self, places: np.ndarray) -> "Labels":
        names, keys = [self.names[at] for at in places], [self.keys[at] for at in places]
        return Labels(names, keys, self.patients[places], self.findings[places])

    def digest(self) -> bytes:
        arrays = self.patients.astype("<i8").tobytes() + self.findings.tobytes()
        return hashlib.sha256("\n".join(self.keys).encode() + arrays).digest()


def image_key(name: str) -> str:
    """Return the key that matches table rows to files: the name in lower case, without folder or image suffix."""
    base = name.replace("\\", "/").rpartition("/")[2].lower()
    return base.rpartition(".")[0] if base.endswith(IMAGE_SUFFIXES) else base


def find_table(request: DataRequest) -> Path:
    """Return the label table's path, found by its name or else by its header. The images are below its folder."""
    for folder in candidate_folders(request, NAME, "sample"):
        files = [path for path in entries(folder) if not path.name.startswith("~$")]  # Excel's locks
        by_name = {path.name.lower(): path for path in files if path.name.lower().endswith(_TABLE_SUFFIXES)}
        usual = (by_name.get(stem + suffix) for stem in _USUAL_TABLES for suffix in _TABLE_SUFFIXES)
        tables = list(filter(None, usual))[:1] or list(filter(_is_label_table, by_name.values()))
        if len(tables) > 1:
            names = ", ".join(path.name for path in tables)
            raise DataError(f"{folder} has the label tables {names}. Name the one to use Data_Entry_2017_v2020.csv.")
        if tables:
            return tables[0]
    what = "Data_Entry_2017_v2020.csv, or another CSV file with the columns Image Index and Finding Labels"
    raise missing(request, NAME, what, [CSV, TAR])


def read_labels(path: Path) -> Labels:
    """Read and validate the label table. Identical rows for one image are merged."""
    table = _open_table(path)
    titles = ("Image Index", "Finding Labels", "Patient ID")
    columns = [find_column(path, table.header, title) for title in titles]
    rows: dict[str, tuple[int, int, str, int]] = {}  # by key: patient, findings as bits, name, line
    for line, cells in table.rows:
        name, findings, patient = (None if column is None else cells[column] for column in columns)
        key = image_key(name or "")
        try:
            if not name or not key:
                raise ValueError("its Image Index is empty. Fill it in, or delete the row.")
            entry = (_patient(patient, key), _finding_bits(findings or ""), name, line)
        except ValueError as error:
            raise row_error(path, line, str(error)) from None
        first = rows.setdefault(key, entry)
        if first[:2] != entry[:2]:
            problem = f"{name} is also in row {first[3]}, with other findings or another patient."
            raise row_error(path, line, f"{problem} Keep one of the two.")
    if not rows:
        raise DataError(f"{path} has a header but no rows.")
    keys = sorted(rows, key=lambda key: (rows[key][0], key))
    patients, bits, names, _ = zip(*(rows[key] for key in keys), strict=True)
    marks = (np.array(bits)[:, None] >> np.arange(len(FINDINGS))) & 1
    return Labels(list(names), keys, np.array(patients, np.int64), marks.astype(np.uint8))


def _open_table(path: Path) -> Table:
    def is_header(cells: list[str]) -> bool:
        return {"imageindex", "findinglabels"} <= set(map(plain_name, cells))

    return read_table(path, is_header, "the columns Image Index and Finding Labels")


def _is_label_table(path: Path) -> bool:
    with suppress(DataError):
        _open_table(path)
        return True
    return False


@lru_cache(maxsize=4096)  # the full table has under a thousand different cells
def _finding_bits(cell: str) -> int:
    """Parse a Finding Labels cell into a bit mask, in the order of FINDINGS."""
    known = {plain_name(name): 1 << place for place, name in enumerate(FINDINGS)} | {"nofinding": 0, "nofindings": 0}
    words = [word.strip() for word in re.split(r"[|,;]", cell) if word.strip()]
    if not words:
        raise ValueError(f"its Finding Labels cell is empty. Give the findings, or {_NO_FINDING!r}.")
    if unknown := [word for word in words if plain_name(word) not in known]:
        raise ValueError(str(unknown_name("finding", unknown[0], [*FINDINGS, _NO_FINDING])))
    bits = {known[plain_name(word)] for word in words}
    if 0 in bits and len(bits) > 1:
        raise ValueError(f"{cell!r} gives findings beside {_NO_FINDING!r}. Keep one or the other.")
    return sum(bits)


def _patient(cell: str | None, key: str) -> int:
    """Parse a Patient ID cell. NIH's file names contain the id too, which resolves ambiguous cells such as 1.230."""
    named = int(match[1]) if (match := NIH_KEY.fullmatch(key)) else None
    if cell is None:
        if named is None:
            raise ValueError(f"the name {key!r} does not tell the patient. Add a Patient ID column.")
        return named
    if whole := re.fullmatch(r"'?\+?(\d{1,18})([.,]00?)?", cell):
        return int(whole[1])
    with suppress(ValueError):
        if named is not None and (re.sub(r"\D", "", cell) == str(named) or float(cell) == named):
            return named
    raise ValueError(f"its Patient ID is {cell!r}, not a whole number. Correct it, or delete the row.")
