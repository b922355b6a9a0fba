"""Large data stays on disk, every prompt is measured before the first step, and values stay as typed."""

import csv
import datetime
import gzip
import io
import json
import random
import sys
import tracemalloc

import psutil
import pytest

from elbowroom.grpo_replay.config import GRPOConfig
from elbowroom.grpo_replay.config.settings import SourceSettings
from elbowroom.grpo_replay.data import loading, text
from elbowroom.grpo_replay.data.feed import RowFeed
from elbowroom.grpo_replay.data.loading import RowFormat, load_rows
from elbowroom.grpo_replay.data.prompts import PromptCodec
from elbowroom.grpo_replay.data.scan import scan_datasets
from elbowroom.grpo_replay.rewards import exact_match

PIECES = ["a", "b c", ",", '"', "\n", "é", "\U0001f600", "\\", "{", "]", "true", " "]


def rows_of(path, split="train"):
    return list(load_rows(str(path), RowFormat(), split))


def text_for(path, rows):
    if path.suffix == ".csv":
        writer = csv.DictWriter(buffer := io.StringIO(), list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return buffer.getvalue()
    if path.suffix == ".json":
        return json.dumps(rows, indent=1)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.mark.parametrize("seed", range(60))
def test_rows_do_not_depend_on_where_a_file_is_cut_into_chunks(tmp_path, monkeypatch, seed):
    rng, path = random.Random(seed), tmp_path / f"rows.{('csv', 'json', 'jsonl')[seed % 3]}"
    values = ["x"] if path.suffix == ".csv" else [True, None, -1.5e-7, [[], {"a": 12345}]]
    rows = [
        {"prompt": "?" + "".join(rng.choices(PIECES, k=rng.randint(0, 30))), "answer": rng.choice(values)}
        for _ in range(rng.randint(1, 20))
    ]
    content = text_for(path, rows).replace("\n", rng.choice(["\n", "\r\n", "\r\r\n", "\r"])) + rng.choice(["", "\x1a"])
    path.write_bytes(content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    monkeypatch.setattr(text, "_CHUNK", rng.randint(6, 40))
    monkeypatch.setattr(loading, "_FEW_ROWS", 0)
    loaded = load_rows(str(path), RowFormat())
    assert list(loaded) == rows == [loaded[index] for index in range(len(loaded))]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_a_large_file_is_never_held_and_is_read_once(tmp_path, monkeypatch, suffix):
    path, rows = tmp_path / f"rows.{suffix}", [{"prompt": f"{n} {'word ' * 2000}"} for n in range(6000)]
    path.write_text(text_for(path, rows))
    tracemalloc.start()
    try:
        loaded = load_rows(str(path), RowFormat())
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()
    assert (len(loaded), loaded[5999], loaded[5999].where) == (6000, rows[5999], loaded[-1].where)
    with monkeypatch.context() as patch:
        patch.setattr(loading, "write_records", None)
        assert load_rows(str(path), RowFormat())[17] == rows[17]
    path.write_text(text_for(path, rows[::-1]))
    assert load_rows(str(path), RowFormat())[0] == rows[-1]
    assert loaded[0] == rows[0]  # A run that has begun keeps its rows.


def test_parquet_keeps_types_that_json_lacks(tmp_path, monkeypatch):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"prompt": f"{n}", "day": datetime.date(2000, 1, n + 1), "raw": bytes([n])} for n in range(9)]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet", row_group_size=4)
    monkeypatch.setattr(loading, "_FEW_ROWS", 0)
    assert rows_of(tmp_path / "rows.parquet") == rows


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's pages are given back")
def test_a_mapped_data_set_stays_out_of_the_rss_and_is_measured_once(tokenizer, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    columns = {"prompt": [f"{n}" + "a" * 20_000 for n in range(3000)]}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "saved")
    dataset, codec = datasets.load_from_disk(tmp_path / "saved"), PromptCodec(tokenizer, None, 10**6)
    found = scan_datasets([("rows", dataset)], codec, exact=False)
    assert len(RowFeed(dataset, 8, SourceSettings.of(GRPOConfig())).take(1000, lambda index: False)) == 1000
    assert sum(part.rss for part in psutil.Process().memory_maps() if "saved" in part.path) < 2**23
    monkeypatch.setattr("elbowroom.grpo_replay.data.scan._measure", lambda *_: 1 / 0)
    assert scan_datasets([("rows", datasets.load_from_disk(tmp_path / "saved"))], codec, exact=False) == found
    with pytest.raises(ZeroDivisionError):  # Other rows are measured anew.
        scan_datasets([("rows", dataset.select(range(2999)))], codec, exact=False)


@pytest.mark.parametrize("seed", range(20))
def test_the_longest_prompt_is_found_by_its_tokens(tokenizer, monkeypatch, seed):
    rng = random.Random(seed)
    tokenizer.add_tokens(["longword"])
    texts = [
        "".join(rng.choices(["longword", rng.choice(["1", "longword"])], k=rng.randint(3, 99))) for _ in range(300)
    ]
    rows = [{"prompt": rng.choice([text, [{"role": "user", "content": text}]])} for text in texts]
    longest = max(len(PromptCodec(tokenizer, None, None).encode(row).token_ids) for row in rows)
    assert scan_datasets([("rows", rows)], PromptCodec(tokenizer, None, None), exact=True).longest_prompt == longest
    assert (
        scan_datasets([("rows", rows)], PromptCodec(tokenizer, None, longest + 1), exact=False).longest_prompt
        == longest
    )
    with pytest.raises(ValueError, match=f"has {longest} tokens"):
        scan_datasets([("rows", rows)], PromptCodec(tokenizer, None, longest), exact=False)


def test_a_short_prompt_of_many_tokens_is_refused_at_the_start(make_trainer, make_model, tokenizer):
    tokenizer.add_tokens(["longword"])
    rows = [{"prompt": "longword" * 100}] * 170 + [{"prompt": "1 " * 130}]
    with pytest.raises(ValueError, match=r"Row 170 of `train_dataset`: .* has 260 tokens"):
        make_trainer(make_model(vocab_size=len(tokenizer)), rows=rows)


def test_a_huge_prompt_is_refused_from_its_first_piece(make_trainer, monkeypatch):
    sizes, count = [], PromptCodec.count_tokens
    monkeypatch.setattr(
        PromptCodec, "count_tokens", lambda self, texts, **kw: sizes.extend(map(len, texts)) or count(self, texts, **kw)
    )
    with pytest.raises(ValueError, match=r"has over \d+ tokens"):
        make_trainer(rows=[{"prompt": "a" * 5_000_000}])
    assert 0 < sum(sizes) < 100_000


def test_a_folders_values_stay_as_typed(tmp_path):
    pytest.importorskip("datasets")
    (tmp_path / "train-0.csv").write_text("prompt,answer\na,007\nb,3.10\n")
    (tmp_path / "train-1.csv.gz").write_bytes(gzip.compress(b"prompt,answer\nc,NA\nd,\n"))
    (tmp_path / "test.csv").write_text("prompt,answer\ne,1\n")
    assert [row["answer"] for row in rows_of(tmp_path)] == ["007", "3.10", "NA", None]
    assert [row["prompt"] for row in rows_of(tmp_path, "train[50%:]+test")] == ["c", "d", "e"]
    with pytest.raises(ValueError, match="no split 'validation'"):
        rows_of(tmp_path, "validation")


@pytest.mark.parametrize("source", ["train.jsonl", "."])
def test_json_answers_match_as_typed_and_keep_their_types(tmp_path, source):
    typed = ["3.10", "true", "1e3", '"2020-01-01"', "7"]
    (tmp_path / "train.jsonl").write_text("".join(f'{{"prompt": "a", "answer": {value}}}\n' for value in typed))
    answers = [row["answer"] for row in rows_of(tmp_path / source)]
    assert answers == [3.1, True, 1000.0, "2020-01-01", 7]
    assert (isinstance(answers[0], float), answers[1] is True) == (True, True)
    assert exact_match([value.strip('"') for value in typed], answer=answers) == [1] * 5
    assert exact_match(["3.1"], answer=answers[:1]) == [0]


@pytest.mark.parametrize("rest", ["\t1", ""])
def test_a_stray_quote_never_joins_rows_in_silence(tmp_path, caplog, rest):
    lines = ['"Hello, she said', "two", 'a nail of 12"', "four"]
    (path := tmp_path / "rows.tsv").write_text(f"prompt{rest}\n" + "".join(f"{line}{rest}\n" for line in lines))
    if rest:
        with pytest.raises(ValueError, match="line 2: a quote joins 3 lines"):
            rows_of(path)
    else:  # A spreadsheet writes a cell of three lines just so.
        assert len(rows_of(path)) == 2
        assert "line 2: a quote joins 3 lines" in caplog.text


@pytest.mark.parametrize("between", ["two\t2\n\n", 'a ""word""\t2\n'])
def test_a_stray_quote_is_seen_across_odd_lines(tmp_path, caplog, between):
    (path := tmp_path / "rows.tsv").write_text(f'prompt\tanswer\n"To be\t1\n{between}a nail of 12"\t3\n')
    rows_of(path)
    assert "line 2: a quote joins" in caplog.text


def test_a_quoted_title_and_table_in_a_tsv_cell(tmp_path):
    (path := tmp_path / "rows.tsv").write_text('id\tprompt\n1\t"Table:\nname\tage"\n2\tb\n')
    assert [row["prompt"] for row in rows_of(path)] == ["Table:\nname\tage", "b"]


def test_a_short_row_in_a_folder_has_empty_cells(tmp_path):
    (tmp_path / "train.csv").write_text("prompt,answer\na\nb,007\n")
    assert [row["answer"] for row in rows_of(tmp_path)] == [None, "007"]


def test_a_file_that_a_folder_leaves_out_is_named(tmp_path, caplog):
    for name in ("train.csv", "algebra.csv"):
        (tmp_path / name).write_text("prompt\na\n")
    assert len(rows_of(tmp_path)) == 1
    assert "algebra.csv" in caplog.text
