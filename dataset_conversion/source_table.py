"""The table that maps case identifiers to their sources. It identifies patients."""

import csv
from collections.abc import Sequence
from pathlib import Path

from nnunet_sunetpp.dataset_conversion.outcome import Conversion, get_source_table_path
from nnunet_sunetpp.errors import SunetppError, make_output_exists_error
from nnunet_sunetpp.report.tables import write_csv
from nnunet_sunetpp.storage.outputs import OutputRecord
from nnunet_sunetpp.utils.atomic import create_temporary_directory

_COLUMNS = ("case", "source", "path", "part", "choices", "repairs", "refusal")
# Excel needs the byte order mark to show accents in names.
_ENCODING = "utf-8-sig"

Row = dict[str, str]


def check_overwrite_allowed(dataset_directory: Path, overwrite: bool) -> OutputRecord:
    """Return the table's record. Raise on an unrecorded or edited table, unless ``overwrite``."""
    table = get_source_table_path(dataset_directory)
    record = OutputRecord.read(table.parent, _get_record_path(table), overwrite)
    record.check_overwrite_allowed([table.name], overwrite, "-d or --name")
    return record


def write_table(conversion: Conversion, overwrite: bool) -> None:
    table = conversion.source_table
    with create_temporary_directory(table.parent) as temporary_directory:
        _write_rows(temporary_directory / table.name, _build_rows(conversion))
        check_overwrite_allowed(conversion.folder, overwrite).commit(
            {table.name: temporary_directory / table.name}
        )


def read_rows(dataset_directory: Path, overwrite: bool) -> list[Row]:
    """Return no rows if the table is missing, or if it is unreadable and ``overwrite`` is set."""
    if not (table := get_source_table_path(dataset_directory)).exists():
        return []
    try:
        with table.open(encoding=_ENCODING, newline="") as file:
            rows = list(csv.DictReader(file, restval=""))
    except (UnicodeDecodeError, csv.Error):
        rows = []
    if rows and all(row.keys() >= {*_COLUMNS} and None not in row for row in rows):
        return rows
    if overwrite:
        return []
    reason = f"is no longer a UTF-8 table with the columns {','.join(_COLUMNS)}"
    raise make_output_exists_error(table, reason, "-d")


def stage_updated_table(conversion: Conversion, rows: Sequence[Row], directory: Path) -> None:
    """Write ``rows`` with the outcomes of ``conversion`` to ``directory``. Edits are kept."""
    table, new_rows = conversion.source_table, _build_rows(conversion)
    sources = {o.source.name for o in (*conversion.outcomes, *conversion.unchanged)}
    updates = {row["case"]: row for row in new_rows if not row["refusal"]}
    rows = [
        row | updates.pop(row["case"], {})
        for row in rows
        if not (row["refusal"] and row["source"] in sources)
    ]
    rows += [*updates.values(), *(row for row in new_rows if row["refusal"])]
    staged = directory / table.name
    _write_rows(staged, rows)
    try:
        check_overwrite_allowed(conversion.folder, overwrite=False)
    except SunetppError:  # An edited table stays marked as edited.
        return
    OutputRecord(directory, _get_record_path(staged)).commit({table.name: staged})


def _build_rows(conversion: Conversion) -> list[Row]:
    partitions, rows = conversion.get_partitions(), []
    for outcome in conversion.outcomes:
        source = outcome.source
        path = source.images[0] if source.images else source.root
        cells = [outcome.case, source.name, str(path), partitions.get(outcome.case, "refused")]
        cells += ["; ".join(outcome.choices), " ".join(outcome.warnings), outcome.error_message]
        rows.append(dict(zip(_COLUMNS, cells, strict=True)))
    return rows


def _write_rows(path: Path, rows: Sequence[Row]) -> None:
    header = list(dict.fromkeys([*(rows[0] if rows else ()), *_COLUMNS]))
    cells = ([row.get(column, "") for column in header] for row in rows)
    write_csv(path, header, cells, encoding=_ENCODING, mode=0o600)


def _get_record_path(table: Path) -> Path:
    return table.with_name(f".{table.stem}.json")
