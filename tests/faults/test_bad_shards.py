"""A damaged container gets one quick error, with the file, the row and the cause."""

import gzip
import random
import tarfile
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.data import chat, picture, write_records
from support.inspecting import index_of, on, refusal
from support.shards import members_of, questions, write_parquet, write_tar

MIB = 1 << 20


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return folder, questions(folder, 6)[0]


def refusal_of(path, content, **flags):
    path.write_bytes(content)
    return refusal(path, **flags)


def zeroed(content, start, size):
    return content[:start] + bytes(size) + content[start + size :]


def test_damaged_parquet(plain, tmp_path):
    folder, records = plain
    path = write_parquet(tmp_path / "a.parquet", records, folder, row_group_size=2, write_page_checksum=True)
    whole, column = path.read_bytes(), pq.read_metadata(path).row_group(1).column(0)
    for content in (whole[: len(whole) // 2], b"", zeroed(whole, len(whole) - 900, 800)):
        assert f"{path}: the Parquet footer: it is cut off or damaged" in refusal_of(path, content)
    for start in (column.dictionary_page_offset, column.dictionary_page_offset + 2000):
        error = refusal_of(path, zeroed(whole, start, 64))
        assert f"{path}, row 2: the row group of rows 2 to 3: it is cut off or damaged" in error
    assert index_of(path, on_bad_record="skip")["train"] == [0, 1, 4, 5]
    assert "is a Git LFS pointer" in refusal_of(path, b"version https://git-lfs.github.com/spec/v1\n")


def test_random_damage_never_crashes(plain, tmp_path):
    folder, records = plain
    texts = [chat(record["question"], record["answer"], score=[0.5], ok=True) for record in records]
    wholes = [
        write_parquet(tmp_path / "a.parquet", texts, row_group_size=2, compression="none").read_bytes(),
        write_tar(tmp_path / "a.tar", [(f"{n}.json", text) for n, text in enumerate(texts)]).read_bytes(),
    ]
    draw = random.Random(0)
    for whole, end in zip(
        wholes,
        (pq.read_metadata(tmp_path / "a.parquet").row_group(2).column(0).data_page_offset, 0),
        strict=True,
    ):
        for n in range(150):
            content = bytearray(whole)
            content[
                draw.randrange(4, end) if end else 512 + draw.randrange(100) + 1024 * draw.randrange(6)
            ] = draw.randrange(256)
            (tmp_path / f"{end}-{n}.shard").write_bytes(content)
    assert "1800 records: " in on("check", tmp_path / "*.shard", status=1).stdout


def test_wrong_column_types(plain, tmp_path):
    content = (plain[0] / "0.jpg").read_bytes()
    cases = [
        ({"image": 7}, "each image must be given as a path, a URI or bytes, but one is a number"),
        ({"image": b"text"}, "the embedded image: "),
        ({"image": {"bytes": content[:-900], "path": "cut.jpg"}}, "cut.jpg: "),
        ({"question": b"Who?"}, '"question" must be text or a list of messages, but is bytes'),
        ({"answer": [[1]]}, '"answer" must be text, a number, or a list of those'),
        ({"messages": 1.5}, '"messages" must be a list with a message in it, but is a number'),
        ({"photo": content}, """try --columns '{"photo": "images"}'"""),
        ({"answer": [False] * (5 * MIB)}, "over the limit of 4194304 values"),
    ]
    for n, (fields, _) in enumerate(cases):
        write_parquet(tmp_path / f"{n}.parquet", [{"question": "Who?", "answer": "A cat.", **fields}])
    lines = on("check", tmp_path, status=1).stdout.splitlines()
    for n, (_, cause) in enumerate(cases):
        assert lines[n].startswith(f"{tmp_path}/{n}.parquet, row 0: ") and cause in lines[n]


def test_damaged_tar(plain, tmp_path):
    folder, records = plain
    members = list(members_of(records, folder))
    path = write_tar(tmp_path / "a.tar", members)
    with tarfile.open(path) as archive:
        whole, header = path.read_bytes(), archive.getmember("003.json").offset
    for content, cause in [
        (whole[: header - 700], "cut off or damaged: Truncated"),
        (whole[:header], "cut off: it lacks its end mark"),
        (zeroed(whole, header + 148, 8), "cut off or damaged: Damaged"),
        (zeroed(whole, header, 512), f"it ends at byte {header} of"),
        (whole[:header] + bytes(2 * MIB), f"it ends at byte {header} of"),
    ]:
        error = refusal_of(path, content)
        assert f"{path}, sample 3 (003): " in error and cause in error
    path.write_bytes(whole[:header] + bytes(20 * 1024))
    assert "its last records are lost" in on("check", path, status=1).stderr
    assert "several were joined" in refusal_of(path, whole + whole)
    assert "the tar file is cut off or damaged" in refusal_of(path, b"no archive " * 99)
    assert "000.json does not follow the other members" in refusal(
        write_tar(path, members[::2] + members[1::2])
    )
    assert 'sample 0: 000.jpg: the record has the field "jpg" twice' in refusal(
        write_tar(path, members[:1] + members)
    )
    unwanted = [("0.question.txt", "Who?"), ("0.answer.txt", "Bah"), ("0.label.txt", "false\n")]
    assert '"label" is false' in refusal(write_tar(path, unwanted))
    assert "sample 0: 000.json: malformed JSON" in refusal(write_tar(path, [members[0], ("000.json", "{")]))
    link = tarfile.TarInfo("005.jpg")
    link.type, link.linkname = tarfile.LNKTYPE, "000.jpg"
    with tarfile.open(write_tar(path, members), "a") as archive:
        archive.addfile(link)
    assert "sample 5: 005.jpg: a link, not a file" in refusal(path)


def test_damaged_compression(tmp_path):
    lines = write_records(tmp_path / "a.jsonl", [chat(str(n), "Ho") for n in range(50)]).read_bytes()
    packed, path = gzip.compress(lines), tmp_path / "a.jsonl.gz"
    assert f"{path}:51: the gzip data is cut off" in refusal_of(path, packed[:-4])
    assert f"{path}:51: the gzip data is damaged: incorrect data check" in refusal_of(
        path, zeroed(packed, len(packed) - 8, 4)
    )
    assert f"{path}:1: the zstd data is cut off" in refusal_of(
        path, pa.compress(lines, "zstd", asbytes=True)[:-9]
    )
    assert "is compressed twice" in refusal_of(path, gzip.compress(packed))


def test_an_unpacked_copy_is_kept_until_its_file_changes(tmp_path):
    path, found = tmp_path / "a.jsonl.gz", []
    for count in (1, 1, 2):
        path.write_bytes(
            gzip.compress(write_records(tmp_path / "a", [chat("Hi", "Ho")] * count).read_bytes(), mtime=0)
        )
        assert index_of(path, index_dir=tmp_path / "index")["summary"]["records"] == count
        [copy] = [file for file in (tmp_path / "index/data").glob("*/*") if file.name != "lock"]
        found.append((copy, copy.stat().st_mtime_ns))
    assert found[0] == found[1] != found[2]


@pytest.mark.reference
def test_decompression_bombs(tmp_path):
    flags = dict(index_dir=tmp_path / "index")
    opening = b'{"question": "Hi", "answer": "Ho"}\n'
    zstd = (
        pa.compress(opening, "zstd", asbytes=True) + pa.compress(bytes(64 * MIB), "zstd", asbytes=True) * 2000
    )
    error = refusal_of(tmp_path / "a.jsonl.zst", zstd, **flags)
    assert "a.jsonl.zst:2: its first" in error and "like a decompression bomb" in error
    assert [file.name for file in (tmp_path / "index/data").glob("*/*")] == ["lock"]
    member = zlib.compress(bytes(MIB), wbits=31) * 5000
    error = refusal(write_tar(tmp_path / "a.tar", [("0.json.gz", member)]))
    assert "a.tar, sample 0: 0.json.gz: it unpacks to over the limit" in error

    def bomb(name, column, **options):
        error = refusal(write_parquet(tmp_path / name, pa.table({"answer": column}), **options))
        assert f"{name}, row 0: " in error and "like a decompression bomb" in error

    words = pa.array(["a" * MIB])
    bomb("page.parquet", pa.chunked_array([words] * 300), compression="zstd", use_dictionary=False)
    repeated = pa.DictionaryArray.from_arrays(pa.array([0] * 100000, pa.int32()), words)
    bomb("dictionary.parquet", repeated, compression="zstd", store_schema=False)
    bomb("rows.parquet", pa.nulls(10_000_000), row_group_size=10_000_000)


@pytest.mark.parametrize(
    "content, message",
    [
        (b'question,answer\nA,B\nC,"D\nE,F\n', "a.csv:3: a quote is not closed"),
        (
            b'question,answer\r\nA,B\r\n"C" she said,D\r\nE,"F"\r\n',
            "a.csv:3: a quotation mark stands within a cell",
        ),
        (b'"question,answer\nA,B\n', "a.csv:1: a quote is not closed"),
        (
            b"question,answer\nA,B\nC,D, or E\nF,G\n",
            "a.csv:3: the row has 3 cells, but the header on line 1 has 2",
        ),
        (b"question,answer,id\nA,B,1\nC,D", "a.csv:3: the row has 2 cells"),
        (b"question,answer\nA,caf\xe9\n", "a.csv:2: cell 2 is not UTF-8"),
        (b"question,answer,answer\nA,B,C\n", 'a.csv:1: the header has the name "answer" twice'),
        (b"Who?,A cat.\nWhy?,Ask.\n", 'its fields are "Who?" (text), "A cat." (text)'),
        (b"question,answer\n", "a.csv: no records"),
        (b"PK\x03\x04", "a.csv is a zip file or a workbook"),
    ],
)
def test_bad_tables(tmp_path, content, message):
    assert message in refusal_of(tmp_path / "a.csv", content)


def test_an_edit_within_a_large_shard_is_noticed(tmp_path):
    """Its hash is remembered, and the edit keeps its size."""
    flags = dict(index_dir=tmp_path / "index", columns='{"padding": null}')
    found = []
    for answer in ("Ho", "Ho", "Oh no"):
        members = [
            ("0.padding", bytes(3 * MIB)),
            ("0.json", chat("Hi", answer)),
            ("1.json", chat("Hi", "Ho")),
            ("1.padding", bytes(3 * MIB)),
        ]
        if len(found) != 1:
            write_tar(tmp_path / "a.tar", members)
        found.append(index_of(tmp_path / "a.tar", **flags))
        assert len(list((tmp_path / "index").glob("*.hash"))) == 1 + (answer != "Ho")
    assert found[0] == found[1] and found[2]["sizes"][0]["labels"] > found[0]["sizes"][0]["labels"]


def test_data_that_fits_no_shape_is_not_read_to_its_end(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [{"text": "Hi"}] * 5000)
    error = refusal(path)
    assert f"{path}, row 0: " in error and "--columns" in error and "the others were not read" in error
    assert "0 good, 5000 bad" in on("check", path, status=1).stdout


@pytest.mark.parametrize(
    ("content", "good"),
    [
        ("question,answer\nWho?,Me,\nWhy?,So,\nHow?,Thus,\n", 3),
        ("Exported,2024,\nid,question,answer\n1,Who?,Me\n2,Why?,So\n", 2),
        ("question,answer,note\nWho?,Me\nWhy?,So\nHow?,Thus,x\n", 1),
    ],
)
def test_a_header_of_known_names_is_found_whatever_the_widths(tmp_path, content, good):
    (tmp_path / "a.csv").write_text(content)
    assert f": {good} good" in on("check", tmp_path / "a.csv", status=int(good == 1)).stdout


def test_shards_beside_an_imagefolder_are_not_left_out_silently(tmp_path):
    picture(tmp_path / "a.png")
    write_records(tmp_path / "metadata.jsonl", [{"file_name": "a.png", "question": "Who?", "answer": "Me"}])
    assert "leaves out" not in on("check", tmp_path).stderr
    write_records(tmp_path / "more.jsonl", [chat("Hi", "Ho")])
    assert "leaves out 1 other data file" in on("check", tmp_path).stderr
