import csv
import io
import json
import random
import re

import pytest

from elbowroom.grpo_replay.data.loading import RowFormat, load_rows

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
PIECES = ["a", "b c", ",", ";", "\t", '"', "\n", "\n\n", "é", "\u2028", "007", "NA", "|", " ", "\\"]


def load(tmp_path, name, content, **shape):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_rows(str(path), RowFormat(**shape))


@pytest.mark.parametrize("seed", range(120))
def test_any_way_of_saving_gives_the_same_rows(tmp_path, seed):
    rng = random.Random(seed)
    texts = ("".join(rng.choices(PIECES, k=rng.randint(0, 5))) for _ in range(8))
    rows = [{"prompt": f"{text}?{next(texts)}", "answer": str(n)} for n, text in enumerate(texts)]
    spell = rng.choice([str.lower, str.upper, str.title])
    records = [{spell(name): value for name, value in row.items()} for row in rows]
    blank, kind = rng.choice(["", "\n", "  \n\n"]), rng.choice(["csv", "csv", "jsonl", "json"])
    if kind == "csv":
        buffer = io.StringIO()
        quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        writer = csv.writer(buffer, delimiter=rng.choice(",;\t"), quoting=quoting, lineterminator="\n")
        for cells in [records[0].keys(), *(record.values() for record in records)]:
            buffer.write(blank)
            writer.writerow(cells)
        text = buffer.getvalue()
    elif kind == "jsonl":
        text = "".join(f"{blank}{json.dumps(record, ensure_ascii=False)}\n" for record in records)
    else:
        text = blank + json.dumps(records, indent=rng.choice([None, 2])) + blank
    content = text.replace("\n", rng.choice(["\n", "\r\n"])).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))

    loaded = load(tmp_path, f"data.{spell(kind)}", content)
    assert [{"prompt": row["prompt"], "answer": row["answer"]} for row in loaded] == rows


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nprompt;answer\nHi, you;1\n",
        "My prompts\n\nprompt;answer;;\nHi, you;1;;\n;;;\n",
        'answer, prompt\n1, "Hi, you"\n',
        ',prompt,answer\n0,"Hi, you",1\n',
    ],
)
def test_what_spreadsheets_add_is_passed_over(tmp_path, text):
    assert load(tmp_path, "data.csv", text) == [{"prompt": "Hi, you", "answer": "1"}]


def test_chats_in_every_format(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist([{"Prompt": CHAT}]), tmp_path / "data.parquet")
    cell = json.dumps(CHAT).replace('"', '""')
    assert (
        load_rows(str(tmp_path / "data.parquet"), RowFormat())
        == load(tmp_path, "data.jsonl", json.dumps({"messages": CHAT}))
        == load(tmp_path, "data.csv", f'prompt\n"{cell}"\n')
        == load(tmp_path, "data.csv", "Question\nHi\n", prompt_column="question", system_prompt="Be brief.")
        == [{"prompt": CHAT}]
    )


def test_joined_files_repeat_their_header_in_any_form(tmp_path):
    text = 'prompt,answer\na,1\n\ufeff"prompt",answer\nb,2\nPrompt,Answer\nc,3\n'
    assert [row["prompt"] for row in load(tmp_path, "data.csv", text)] == ["a", "b", "c"]


def test_a_very_long_cell(tmp_path):
    assert load(tmp_path, "data.csv", "prompt\n" + "x" * 200_000) == [{"prompt": "x" * 200_000}]


def test_folders_and_the_hub(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict({"prompt": [name]}) for name in ("train", "test")})
    splits.save_to_disk(tmp_path / "saved")
    assert load_rows(str(tmp_path / "saved"), RowFormat(), "test") == [{"prompt": "test"}]

    hub = {("someone/sums", "main"): splits}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split: hub[name, config][split])
    assert load_rows("someone/sums", RowFormat(), "train", "main") == [{"prompt": "train"}]
    with pytest.raises(ValueError, match="Could not load the split 'train' of 'someone/else'"):
        load_rows("someone/else", RowFormat())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: this row is not valid JSON"),
        ("d.jsonl", '{"prompt": "a"}\r\n{"text": "b"}', "line 2: there is no `prompt`"),
        ("d.jsonl", '{"prompt": "a"}\n"b"', "line 2: a row must be an object"),
        ("d.jsonl", '{"prompt": 5}', "line 1: the prompt must be text"),
        ("d.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: this row is not valid JSON: the key 'prompt'"),
        ("d.jsonl", '{"prompt": "a", "Prompt": "b"}', "line 1: ['prompt', 'Prompt'] could each be"),
        ("d.jsonl", '{"prompt": [{"role": "user"}]}', "line 1: message 1 needs text"),
        ("d.jsonl", '{"prompt": [{"role": "assistant", "content": "a"}]}', "line 1: the chat ends with"),
        ("d.jsonl", '{"prompt": [{"role": "User", "content": "a"}]}', "line 1: message 1 has the role 'User'"),
        ("d.json", '[\n {"prompt": "a"},\n {"prompt": null}\n]', "line 3: the prompt is empty"),
        ("d.json", '[\n {"prompt": "a"},\n', "line 3: the array is never closed"),
        ("d.csv", 'prompt,answer\n"a\nb",1\n\n,2\n', "line 5: the prompt is empty"),
        ("d.csv", "prompt,answer\na,1\nHi, you,2\n", "line 3: 3 cells, where the header has 2. Put quotes"),
        ("d.csv", "prompt,answer\na\n", "line 2: 1 cells"),
        ("d.csv", 'prompt\na\n"b\nc\n', "line 3: the quotes do not pair up"),
        ("d.csv", "question,answer\na,1\n", "line 1: there is no `prompt` column"),
        ("d.csv", "question,answer\na,1\nb,Messages\nc,2\n", "line 1: there is no `prompt` column"),
        ("d.jsonl", '{"prompt": "a"}\n{"prompt": "b \\ud83d"}', "line 2: the prompt has half of a character"),
        ("d.csv", "prompt\na\ncafé\n".encode("cp1252"), "line 3: this is not UTF-8"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=re.escape(f"{name}, {message}")):
        load(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", "\n", "has no rows"),
        ("d.csv", "", "has no rows"),
        ("d.parquet", "text", "cannot be read as Parquet"),
        ("d.xlsx", "", "must end in"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.* {message}"):
        load(tmp_path, name, content)
