"""Selection of a table reader by file extension."""

from pathlib import Path

from finetune.config.schema import DataConfig
from finetune.data.index import open_source
from finetune.data.readers.files.tree import File
from finetune.data.readers.formats.frames import read_parquet
from finetune.data.readers.formats.json_rows import read_json
from finetune.data.readers.formats.sheets import decode_text, read_text, read_workbook
from finetune.data.readers.formats.table import Table
from finetune.errors import FinetuneError

TEXT = (".csv", ".tsv", ".txt")
JSON = (".json", ".jsonl", ".ndjson")
PARQUET = (".parquet", ".pq")


def is_table(path: str) -> bool:
    return path.lower().endswith((*TEXT, *JSON, *PARQUET, ".xlsx", ".xls"))


def open_table(name: str, file: File, config: DataConfig, scratch: Path) -> Table:
    lower = name.lower()
    if lower.endswith(".xls"):
        raise FinetuneError(f"{name} is in the old Excel format. Save it as .xlsx or .csv.")
    if lower.endswith(PARQUET):
        return read_parquet(name, file, scratch)
    with open_source(file) as stream:
        data = stream.read()
    if lower.endswith(JSON):
        return read_json(name, decode_text(data))
    return (read_workbook if lower.endswith(".xlsx") else read_text)(name, data, config)
