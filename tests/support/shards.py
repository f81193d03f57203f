"""The same records as JSON lines, and in the containers in which data is published."""

import io
import json
import tarfile
from pathlib import Path

from support.data import picture, write_records


def embedded(folder, name):
    return {"bytes": (Path(folder) / name).read_bytes(), "path": name}


def questions(folder, count):
    """Plain records, each with its own picture, and the JSON lines that hold them."""
    records = []
    for n in range(count):
        name = picture(Path(folder) / f"{n}.{('jpg', 'png')[n % 2]}", (56, 56 + 28 * (n % 2)), seed=n).name
        records.append({"image": name, "question": f'Which, "é"\nis {n}?', "answer": f" No. {n};\t😀"})
    return records, write_records(Path(folder) / "plain.jsonl", records)


def write_parquet(path, records, media_folder=None, **options):
    """With `media_folder`, each record's "image" is embedded."""
    import pyarrow
    import pyarrow.parquet

    if media_folder:
        records = [{**record, "image": embedded(media_folder, record["image"])} for record in records]
    table = records if isinstance(records, pyarrow.Table) else pyarrow.Table.from_pylist(records)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, **options)
    return Path(path)


def write_tar(path, members, mode="w", **options):
    """`members` are names with bytes, text or a value for JSON."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as archive:
        for name, value in members:
            text = value if isinstance(value, str | bytes) else json.dumps(value)
            content = text.encode() if isinstance(text, str) else text
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return Path(path)


def members_of(records, media_folder, prefix=""):
    for n, record in enumerate(records):
        yield (
            f"{prefix}{n:03}{Path(record['image']).suffix}",
            (Path(media_folder) / record["image"]).read_bytes(),
        )
        yield f"{prefix}{n:03}.json", {key: value for key, value in record.items() if key != "image"}
