"""Input past a limit is refused with exit status 2 and no traceback, under a cap on memory and time."""

import json
import subprocess
import sys
from itertools import chain

import pytest

from elbowroom.grpo_replay import GRPOConfig
from elbowroom.grpo_replay.cli.yaml_text import parse_yaml
from elbowroom.grpo_replay.config.limits import MAX_NESTING

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
from elbowroom.grpo_replay.cli.main import main
sys.exit(main())
"""
DEEP = "[" * 2000 + "]" * 2000
CHAT_CELL = '"[{""role"": ""user"", ""content"": ' + DEEP + '}]"'
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
COLUMNS = [f"c{n}" for n in range(50_000)]
# Each has the flags, a file's name and its pieces, and a part of the message.
CASES = {
    "nested YAML": ("--config c.yaml", "c.yaml", [f"generation_kwargs: {DEEP}"], "limit of 100 levels"),
    "aliases": ("--config c.yaml", "c.yaml", [ALIASES], "limit of 20,000 values"),
    "merges": ("--config c.yaml", "c.yaml", [MERGES], "limit of 20,000 values"),
    "a circular alias": ("--config c.yaml", "c.yaml", ["reward: &a [*a]"], "inside its own anchor"),
    "large YAML": ("--config c.yaml", "c.yaml", ["# a comment\n" * 2**17], "limit of 1 MiB"),
    "a nested flag": (f"--generation-kwargs {DEEP}", "x", [], "limit of 100 levels"),
    "a nested flag of TRL's": (f"--deepspeed {DEEP}", "x", [], "limit of 100 levels"),
    "a nested reward": (f"--reward length(target={DEEP})", "x", [], "Python literals"),
    "a nested cell": ("--dataset d.csv", "d.csv", [f"prompt\n{CHAT_CELL}"], "line 2: values are nested"),
    "nested JSON": ("--dataset d.jsonl", "d.jsonl", [f'{{"prompt": "a", "b": {DEEP}}}'], "limit of 100 levels"),
    "JSON that Python can parse": (
        "--dataset d.json",
        "d.json",
        [f'{{"prompt": "a", "b": {DEEP[1700:-1700]}}}'],
        "100 levels",
    ),
    "a wide table": ("--dataset d.csv", "d.csv", [",".join(["prompt", *COLUMNS])], "limit of 10,000"),
    "wide JSON": ("--dataset d.json", "d.json", [json.dumps(dict.fromkeys(["prompt", *COLUMNS], "a"))], "of 10,000"),
    "very wide JSON": ("--dataset d.json", "d.json", chain("{", map('"{}": 1,'.format, range(4 * 10**6))), "of 10,000"),
    "a large JSON row": ("--dataset d.json", "d.json", ['{"prompt": "', *["a" * 2**20] * 80], "limit of 64 MiB"),
    "a large line": ("--dataset d.csv", "d.csv", ["prompt\n", *["a" * 2**20] * 80], "line 2: the row is larger"),
    "an open quote": ("--dataset d.csv", "d.csv", ['prompt\n"', *[("a" * 63 + "\n") * 2**14] * 80], "never closed"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize("case", CASES)
def test_refusal_is_quick(tmp_path, case):
    flags, name, pieces, message = CASES[case]
    (tmp_path / "good.csv").write_text("prompt\na\n")
    with (tmp_path / name).open("w") as file:
        file.writelines(pieces)
    arguments = f"train --model ./absent --dataset good.csv --reward length(target=1) {flags}".split()
    done = subprocess.run([sys.executable, "-c", CAPPED, *arguments], cwd=tmp_path, capture_output=True, text=True)
    (tmp_path / name).unlink()
    assert (done.returncode, message in done.stderr, done.stderr.count("\n")) == (2, True, 1), done.stderr[-2000:]
    assert len(done.stderr) < 500


def test_yaml_up_to_the_limit_is_read_with_its_aliases():
    assert parse_yaml("a: &a {x: [1]}\nb: {<<: *a, y: *a}", "text")["b"] == {"x": [1], "y": {"x": [1]}}
    assert str(parse_yaml(text := "[" * MAX_NESTING + "]" * MAX_NESTING, "text")) == text
    chain = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(MAX_NESTING))
    with pytest.raises(ValueError, match="nested deeper"):
        parse_yaml(chain, "text")


def test_a_row_from_python_that_holds_itself(make_trainer):
    (loop := []).extend([loop, loop])
    with pytest.raises(ValueError, match="Row 0 of `train_dataset`: values are nested"):
        make_trainer(rows=[{"prompt": "a", "extra": loop}])


def test_a_config_expands_the_home_folder_and_hides_its_token(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = GRPOConfig("~/runs/a", offload_dir="~/spill", model_init_kwargs='{"token": "hf_secret"}')
    assert (config.output_dir, config.offload_dir) == (str(tmp_path / "runs/a"), str(tmp_path / "spill"))
    assert config.model_init_kwargs == {"token": "hf_secret"}
    assert "hf_secret" not in f"{config} {vars(config)} {config.to_dict()}"
