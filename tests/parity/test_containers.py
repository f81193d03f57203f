"""Files written by datasets, pyarrow and webdataset give the dumps of the same records in JSON lines."""

import base64
import csv
import datetime
import gzip
import json
import shutil

import pyarrow as pa
import pytest
from support.data import chat, clip, picture, write_records
from support.inspecting import assert_all_equal, dumped, index_of, on, refusal
from support.media import needs_ffmpeg
from support.shards import embedded, members_of, questions, write_parquet, write_tar

COUNT = 5


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return folder, *questions(folder, COUNT)


def assert_same(reference, *paths, **flags):
    """Each of `paths` holds the records of `reference`. One run reads them all."""
    count = len(reference.read_text().splitlines())
    samples = dumped([reference, *paths], **flags)
    assert sorted(samples) == list(range(count * (1 + len(paths))))
    for record in range(count):
        assert_all_equal([samples[number] for number in range(record, len(samples), count)])
    assert (
        len(
            {
                samples[n]["input_ids"].tobytes()
                + samples[n].get("pixel_values", samples[n]["labels"]).tobytes()
                for n in range(count)
            }
        )
        == count
    )


def test_parquet_in_each_codec_encoding_and_type(plain, tmp_path):
    folder, records, reference = plain
    options = [dict(compression=codec) for codec in ("none", "snappy", "gzip", "brotli", "zstd", "lz4")]
    options += [
        dict(row_group_size=2, version="1.0", use_compliant_nested_type=False, store_schema=False),
        dict(data_page_version="2.0", write_page_index=True, write_page_checksum=True, data_page_size=1),
        dict(use_dictionary=False, column_encoding={"question": "DELTA_BYTE_ARRAY"}, row_group_size=1),
    ]
    paths = [
        write_parquet(tmp_path / f"{n}.parquet", records, folder, **more) for n, more in enumerate(options)
    ]

    pictures = [embedded(folder, record["image"])["bytes"] for record in records]
    unused = {
        "when": pa.array(range(COUNT), pa.timestamp("ms")),
        "price": pa.array(range(COUNT), pa.decimal128(5, 2)),
        "vector": pa.array([[1.0, None]] * COUNT, pa.list_(pa.float32(), 2)),
        "map": pa.array([[("a", 1)]] * COUNT, pa.map_(pa.string(), pa.uint8())),
        "nothing": pa.nulls(COUNT),
    }
    for text, kind, images in [
        (pa.large_string(), pa.large_list(pa.large_binary()), [[content] for content in pictures]),
        (pa.string_view(), pa.binary_view(), pictures),
        (
            pa.dictionary(pa.int32(), pa.string()),
            pa.list_(pa.binary(), 1),
            [[content] for content in pictures],
        ),
    ]:
        columns = {
            name: pa.array([record[name] for record in records], text) for name in ("question", "answer")
        }
        table = pa.table({**unused, **columns, "images": pa.array(images, kind)})
        paths.append(write_parquet(tmp_path / f"no-extension-{len(paths)}", table, row_group_size=3))
    paths.append(
        write_parquet(
            folder / "paths.parquet", [{**r, "image": {"bytes": None, "path": r["image"]}} for r in records]
        )
    )
    assert_same(reference, *paths)


def test_parquet_answers_that_are_no_text(tmp_path):
    def answering(name, values):
        return write_parquet(tmp_path / name, pa.table({"question": ["What?"], "answer": values}))

    reference = write_records(tmp_path / "a.jsonl", [chat("What?", "0.1")])
    assert_same(reference, answering("float", pa.array([0.1], pa.float32())))
    assert 'row 0: "answer" must be text' in refusal(answering("date", [datetime.date(2024, 2, 1)]))


def test_tar_in_each_format_and_layout(plain, tmp_path):
    import tarfile

    folder, records, reference = plain
    deep = "größe.v1/" + "long" * 40 + "/"
    named, apart = [], []
    for n, record in enumerate(records):
        content, question, answer = (
            embedded(folder, record["image"])["bytes"],
            record["question"],
            record["answer"],
        )
        part = {"type": "image", "image": (f"{n}.page.img.png", "page.img.png", "/elsewhere/a.png")[n % 3]}
        messages = chat([part, {"type": "text", "text": question}], answer)["messages"]
        named += [
            (f"{n}.json.gz", gzip.compress(json.dumps(messages).encode())),
            (f"{n}.page.img.png", content),
        ]
        apart += [
            (f"._{n}.jpg", "a fork"),
            (f"{n}.JPG", content),
            (f"{n}.question.txt", question),
            (f"{n}.answer", answer),
        ]
    assert_same(
        reference,
        write_tar(tmp_path / "ustar.tar", members_of(records, folder), format=tarfile.USTAR_FORMAT),
        write_tar(tmp_path / "gnu.tar", members_of(records, folder, deep), format=tarfile.GNU_FORMAT),
        write_tar(tmp_path / "pax", members_of(records, folder, deep), pax_headers={"comment": "all"}),
        write_tar(tmp_path / "a.tar.gz", members_of(records, folder, "./"), "w:gz"),
        write_tar(tmp_path / "named.tar", [("README", "no field"), *named]),
        write_tar(tmp_path / "apart.tar", apart),
    )


def test_tables_and_compressed_json(plain):
    folder, records, reference = plain
    rows = [list(records[0]), *(list(record.values()) for record in records)]
    coded = [[base64.b64encode(embedded(folder, row[0])["bytes"]).decode(), *row[1:]] for row in rows[1:]]
    nested = [[json.dumps(chat(*row[1:])["messages"]), json.dumps(row[:1])] for row in rows[1:]]
    forms = {
        "plain.csv": (rows, {}, "utf-8"),
        "tabs.tsv": ([rows[0], *coded], dict(delimiter="\t", lineterminator="\n"), "utf-8"),
        "excel.csv": ([["sep=;"], *rows], dict(delimiter=";"), "utf-8-sig"),
        "unicode.csv": (rows, dict(delimiter="\t", quoting=csv.QUOTE_ALL), "utf-16"),
        "title.csv": (
            [["Export, March", "", ""], [], rows[0], ["", "", ""], *rows[1:], [], [" "]],
            {},
            "utf-8",
        ),
        "comma.csv": ([["Export", "March"], *rows], {}, "utf-8"),
        "bars.csv": ([[f"{name.title()} " for name in rows[0]], *rows[1:]], dict(delimiter="|"), "utf-8"),
        "index.csv": ([[n or "", *row, ""] for n, row in enumerate(rows)], {}, "utf-8"),
        "nested.csv": ([["messages", "images"], *nested], {}, "utf-8"),
    }
    for name, (content, dialect, encoding) in forms.items():
        with (folder / name).open("w", newline="", encoding=encoding) as file:
            csv.writer(file, **dialect).writerows(content)
    lines = reference.read_bytes()
    packed = {
        "a.jsonl.gz": gzip.compress(lines[:99]) + gzip.compress(lines[99:]),
        "a.jsonl.zst": b"".join(pa.compress(part, "zstd", asbytes=True) for part in (lines[:99], lines[99:])),
        "a.json.gz": gzip.compress(json.dumps(records).encode("utf-16")),
        "a.csv.gz": gzip.compress((folder / "plain.csv").read_bytes().rstrip()),
        "json.csv": lines,
    }
    for name, content in packed.items():
        (folder / name).write_bytes(content)
    assert_same(reference, *(folder / name for name in [*forms, *packed]))
    done = on("check", folder / "a.*.gz", index_dir=folder / "index")
    assert done.stderr.count(f"is kept unpacked in {folder}/index/data") == 1


def test_tables_that_are_typed_by_hand(tmp_path):
    (tmp_path / "a.tsv").write_bytes(b'question\tanswer\rIs it 5" wide, or 6"?\t{"a": "b"}\r')
    (tmp_path / "a.csv").write_text('question, answer\n"Is it 5"" wide, or 6""?" , "{""a"": ""b""}"\n')
    reference = write_records(tmp_path / "a.jsonl", [chat('Is it 5" wide, or 6"?', '{"a": "b"}')])
    assert_same(reference, tmp_path / "a.tsv", tmp_path / "a.csv")


def test_labels_in_every_container(tmp_path):
    names = [
        picture(tmp_path / f"set/train/{name}/{n}.png", seed=n)
        for n, name in enumerate(["cat", "test", "test"])
    ]
    picture(tmp_path / "set/val/cat/9.png")
    picture(tmp_path / "set/train/.ipynb_checkpoints/0.png")
    reference = write_records(
        tmp_path / "a.jsonl", [{"image": str(name), "label": name.parent.name} for name in names]
    )
    assert_same(reference, tmp_path / "set", task="classify")
    index = index_of(tmp_path / "set", eval_path=tmp_path / "set", task="classify")
    assert (index["train"], index["eval"], index["summary"]["classes"]) == ([0, 1, 2], [3], ["cat", "test"])

    records = [{"image": str(name), "label": 10 - 4 * n} for n, name in enumerate(names)]
    (tmp_path / "a.csv").write_text(
        "image,label\n" + "".join("{image},{label}\n".format(**r) for r in records)
    )
    members = [
        [(f"{n}.png", name.read_bytes()), (f"{n}.cls", str(10 - 4 * n))] for n, name in enumerate(names)
    ]
    assert_same(
        write_records(tmp_path / "b.jsonl", records),
        tmp_path / "a.csv",
        write_parquet(tmp_path / "a.parquet", records, tmp_path),
        write_tar(tmp_path / "a.tar", sum(members, [])),
        task="classify",
    )


def test_folders(plain, tmp_path):
    folder, records, reference = plain
    listed = [{"file_name": r["image"], "question": r["question"], "answer": r["answer"]} for r in records]
    for name in ("jsonl", "parquet", "csv"):
        shutil.copytree(
            folder,
            tmp_path / name / "train",
            ignore=lambda _, names: [n for n in names if not n[0].isdigit()],
        )
    write_records(tmp_path / "jsonl/train/metadata.jsonl", listed)
    write_records(tmp_path / "jsonl/test/metadata.jsonl", listed)
    write_parquet(
        tmp_path / "parquet/train/metadata.parquet",
        [{"images_file_names": [r.pop("file_name")], **r} for r in map(dict, listed)],
    )
    with (tmp_path / "csv/train/metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(listed[0]), *(row.values() for row in listed)])

    write_parquet(tmp_path / "shards/data/train-00000-of-00002.parquet", records[:2], folder)
    write_tar(tmp_path / "shards/data/train-00001-of-00002.tar", members_of(records[2:], folder))
    write_parquet(tmp_path / "shards/data/train-00001-of-00002.parquet", [{"url": "about the tar file"}])
    for name in ("validation", "test"):
        write_parquet(
            tmp_path / f"shards/data/{name}-00000-of-00001.parquet", records[: len(name) % 3], folder
        )
    for name in ("README.md", "dataset_info.json", ".cache/a.json"):
        write_records(tmp_path / "shards" / name, ["no data"])
    for n in range(COUNT):
        write_tar(tmp_path / f"range/{n + 8:03}.tar", members_of(records[n : n + 1], folder))
    assert_same(
        reference,
        *(tmp_path / name for name in ("jsonl", "parquet/", "csv", "shards", "range/{008..012}.tar")),
    )
    done = on("check", tmp_path / "shards", eval_path=tmp_path / "shards")
    assert "--data_path leaves out 2 files named for another split" in done.stderr
    assert "validation-00000" in done.stderr and "evaluation: 1 sample;" in done.stderr


@pytest.mark.parametrize(
    "training, evaluation, others",
    [
        ("Train/a/0.png Train/test/0.png", "Test/a/0.png", ""),
        ("data/train/a/0.png data/train/val/0.png", "data/val/a/0.png", "data/test/a/0.png"),
        ("seg_train/a/0.png seg_train/test_tube/0.png", "seg_test/a/0.png", ""),
        ("car/0.png train/0.png", "val/car/0.png", ""),
        ("train-00000-of-00001.json more.json", "val-00000-of-00001.json", "testB-00000-of-00001.json"),
        ("data-00000-of-00002.json data-00001-of-00002.json", "test.json", ""),
        ("train/coco_val2014.json train_test/train.json", "train_test/test.json", ""),
    ],
)
def test_a_folder_keeps_its_splits_apart(tmp_path, training, evaluation, others):
    for number, name in enumerate(f"{training} {evaluation} {others}".split()):
        if name.endswith(".png"):
            picture(tmp_path / name, seed=number)
        else:
            write_records(tmp_path / name, [{"prompt": name, "label": number % 2}])
    index = index_of(tmp_path, eval_path=tmp_path, task="classify")
    assert (index["train"], index["eval"]) == ([0, 1], [2])
    for record, name in enumerate([*sorted(training.split()), evaluation]):
        done = on("show", tmp_path, eval_path=tmp_path, task="classify", record=record)
        assert f" at {tmp_path / name}:" in done.stdout


@pytest.mark.reference
@needs_ffmpeg
def test_files_that_datasets_and_webdataset_write(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    import datasets
    import webdataset
    from datasets import Dataset, Features, Image, Json, List, Value, Video

    def write(name, rows, features, **options):
        Dataset.from_list(rows, features=Features(features)).to_parquet(tmp_path / name, **options)
        return tmp_path / name

    def stored(names):
        return [embedded(tmp_path, name) for name in names]

    datasets.disable_progress_bars()
    text = Value("string")
    pictures = [picture(tmp_path / f"{n}.png", (56, 56 + 28 * (n % 3)), seed=n).name for n in range(12)]
    lists, turns = [pictures[:1], [], pictures[1:]], [("Who?", "A cat."), ("Sure?", "Yes.")]
    reference = write_records(
        tmp_path / "a.jsonl", [chat(*turns[0], *turns[1], images=names) for names in lists]
    )
    pairs = [{"user": user, "assistant": assistant} for user, assistant in turns]
    cauldron = [
        {"images": stored(names) or None, "texts": pairs, "relevance_ratings": [5, 4]} for names in lists
    ]
    features = {
        "images": List(Image()),
        "texts": List({"user": text, "assistant": text}),
        "relevance_ratings": List(Value("int64")),
    }
    new = write("new.parquet", cauldron, features)
    old = write_parquet(
        tmp_path / "old.parquet",
        pa.parquet.read_table(new),
        row_group_size=2,
        use_compliant_nested_type=False,
    )

    def typed(names):
        contents = [[{"type": "text", "text": words}] for pair in turns for words in pair]
        return chat([{"type": "image"}] * len(names) + contents[0], *contents[1:])["messages"]

    trl = [{"images": stored(names), "messages": typed(names)} for names in lists]
    parts = List({"role": text, "content": List({"type": text, "text": text})})
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for n, names in enumerate(lists):
            members = {f"{k}.png": (tmp_path / name).read_bytes() for k, name in enumerate(names)}
            writer.write({"__key__": f"part/{n}", "json": {"texts": pairs}, **members})
    assert_same(
        reference,
        new,
        old,
        write("trl.parquet", trl, {"images": List(Image()), "messages": parts}),
        write("json.parquet", trl, {"images": List(Image()), "messages": List(Json())}),
        tmp_path / "a.tar",
    )

    clips = [clip(tmp_path / f"{n}.mp4", frames=10 + 20 * n).name for n in range(2)]
    tool = {"type": "function", "function": {"name": "zoom", "parameters": {"by": None}}}
    records = [{"video": name, "question": "What?", "answer": "Grey.", "tools": [tool]} for name in clips]
    rows = [{**record, "video": {**embedded(tmp_path, record["video"]), "path": None}} for record in records]
    columns = Features({"video": Video(), "question": text, "answer": text, "tools": List(Json())})
    rows = [
        {**row, "tools": [json.dumps(tool)]} for row in rows
    ]  # Video() would need torchcodec to encode them
    storage = pa.Table.from_pylist(rows, schema=pa.schema([columns.arrow_schema.field("video")])).column(
        "video"
    )
    table = Dataset.from_list(rows).remove_columns("video").cast_column("tools", List(Json())).data.table
    with webdataset.TarWriter(str(tmp_path / "b.tar.gz")) as writer:
        for record in records:
            writer.write(
                {
                    "__key__": record["video"][0],
                    "mp4": (tmp_path / record["video"]).read_bytes(),
                    "json": record,
                }
            )
    assert_same(
        write_records(tmp_path / "b.jsonl", records),
        write_parquet(tmp_path / "video.parquet", table.append_column("video", storage)),
        tmp_path / "b.tar.gz",
        video_min_pixels=3136,
    )
