"""The offload folder and the mappings over it."""

import json
import multiprocessing
import os
import random
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from elbowroom.offload_weights import (
    OffloadedWeightsLoader,
    PrefixedDataset,
    extract_submodules_state_dict,
    load_offloaded_weight,
    offload_state_dict,
    offload_weight,
    save_offload_index,
    verify_offload_folder,
)
from elbowroom.offload_weights.folder import journal, mappings
from elbowroom.offload_weights.layout import DTYPES

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:.*fork")
forking = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    return child


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_keeps_its_bits_in_any_shape(tmp_path, name):
    dtype = DTYPES[name]
    raw = torch.randint(2 if dtype == torch.bool else 256, (4, 6, dtype.itemsize), dtype=torch.uint8)
    whole = raw.view(dtype)[..., 0]
    cuts = {"whole": ..., "scalar": (1, 2), "empty": slice(0, 0), "strided": (slice(1, 4), slice(None, None, 2))}
    offload_state_dict(tmp_path, {key: whole[cut] for key, cut in cuts.items()} | {"turned": whole.t()})
    expected = {key: raw[cut] for key, cut in cuts.items()} | {"turned": raw.transpose(0, 1)}
    for key, tensor in OffloadedWeightsLoader(save_folder=tmp_path).items():
        assert (tensor.dtype, tensor.shape) == (dtype, expected[key].shape[:-1])
        assert tensor.reshape(-1).view(torch.uint8).tolist() == expected[key].flatten().tolist()
    assert verify_offload_folder(tmp_path) == []


def test_one_weight(tmp_path, same, device):
    weight = torch.randn(2, 3, dtype=torch.bfloat16, device=device, requires_grad=True)
    assert offload_weight(weight, "w", tmp_path) is None
    index = offload_weight(weight, "w", tmp_path, {})
    assert index == {"w": {"shape": [2, 3], "dtype": "bfloat16"}}
    load_offloaded_weight(tmp_path / "w.dat", index["w"]).zero_()
    same(load_offloaded_weight(str(tmp_path / "w.dat"), index["w"]), weight.detach().cpu())


def test_lazy_conjugates_are_resolved(tmp_path, same):
    values = torch.randn(3, dtype=torch.complex64)
    offload_state_dict(tmp_path, tensors := {"plain": values, "conj": values.conj(), "neg": values.conj().imag})
    same(dict(OffloadedWeightsLoader(save_folder=tmp_path)), tensors)


def sample_tensors():
    numbers = torch.arange(6.0).view(2, 3)
    return {"a.w": numbers, "tied": numbers, "b": numbers.bfloat16(), "n": torch.tensor(7), "e": torch.empty(0, 4)}


def test_accelerate_reads_ours_and_we_read_its(tmp_path, same):
    peer, tensors = pytest.importorskip("accelerate.utils.offload"), sample_tensors()
    offload_state_dict(tmp_path / "ours", tensors)
    peer.offload_state_dict(tmp_path / "its", tensors)
    same(dict(peer.OffloadedWeightsLoader(save_folder=tmp_path / "ours")), tensors)
    same(dict(OffloadedWeightsLoader(save_folder=tmp_path / "its")), tensors)
    for name in ["index.json", *(f"{name}.dat" for name in tensors)]:
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "its" / name).read_bytes()
    assert verify_offload_folder(tmp_path / "its") == list(tensors)

    offload_state_dict(tmp_path / "ours", {"b": tensors["b"]})
    peer.offload_state_dict(tmp_path / "ours", {"b": tensors["b"].view(3, 2)})  # the same bytes, in another shape
    assert OffloadedWeightsLoader(save_folder=tmp_path / "ours")["b"].shape == (3, 2)


def test_the_stored_sample_opens(same):
    folder = Path(__file__).parent / "samples" / "folder"
    same(dict(OffloadedWeightsLoader(save_folder=folder)), sample_tensors())
    assert verify_offload_folder(folder) == []


@pytest.mark.parametrize("tool", ["elbowroom.offload_weights", "accelerate.utils"])
def test_tied_tensors_are_rewritten_apart(tmp_path, same, tool):
    offload_state_dict(tmp_path, sample_tensors())
    pytest.importorskip(tool).offload_state_dict(tmp_path, {"tied": torch.ones(1)})
    same(dict(OffloadedWeightsLoader(save_folder=tmp_path)), sample_tensors() | {"tied": torch.ones(1)})


@forking
@pytest.mark.parametrize("steps", range(7))
def test_a_rewrite_that_is_killed_leaves_the_old_tensor_or_the_new(tmp_path, steps):
    old, new = torch.arange(6.0).view(2, 3), torch.arange(6, dtype=torch.int32).view(3, 2)
    offload_state_dict(tmp_path, {"w": old})

    def rewrite():
        left, replace = iter(range(steps)), os.replace

        def dying(*paths):
            next(left, None) is None and os._exit(9)
            replace(*paths)
            next(left, None) is None and os._exit(9)

        os.replace = dying
        offload_state_dict(tmp_path, {"w": new})

    (child := in_a_child(rewrite)).join()
    found, expected = OffloadedWeightsLoader(save_folder=tmp_path)["w"], old if steps < 3 else new
    assert (child.exitcode, found.dtype, found.tolist()) == (9 * (steps < 6), expected.dtype, expected.tolist())
    assert verify_offload_folder(tmp_path) == []


@pytest.mark.parametrize("kind", ["threads", pytest.param("processes", marks=forking)])
def test_writers_keep_each_others_entries_and_a_reader_sees_whole_tensors(tmp_path, kind):
    forms = [torch.full((4, 6), 1.0), torch.full((6, 4), 2, dtype=torch.int32), torch.full((5,), 3.0)]
    offload_state_dict(tmp_path, {"shared": forms[0]})
    stale = OffloadedWeightsLoader(save_folder=tmp_path)

    def write(writer):
        for number in range(15):
            offload_state_dict(tmp_path, {f"{writer}.{number}": torch.tensor(number), "shared": forms[writer]})

    jobs = [lambda writer=writer: write(writer) for writer in range(3)]
    writers = [threading.Thread(target=job) if kind == "threads" else in_a_child(job) for job in jobs]
    for writer in writers if kind == "threads" else ():
        writer.start()
    while any(writer.is_alive() for writer in writers):
        found = stale["shared"]
        assert any(found.dtype == form.dtype and torch.equal(found, form) for form in forms)
    assert len(OffloadedWeightsLoader(save_folder=tmp_path)) == 46
    assert verify_offload_folder(tmp_path) == []


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "a/../../out", "..\\out", "", "a\0", "x" * 300])
def test_a_name_cannot_leave_the_folder(tmp_path, name):
    with pytest.raises(ValueError, match="cannot be a tensor's name"):
        offload_state_dict(tmp_path / "folder", {"fine": torch.ones(1), name: torch.ones(1)})
    assert not list(tmp_path.iterdir())
    (tmp_path / "index.json").write_text(json.dumps({name: {"dtype": "int8", "shape": [1]}}))
    with pytest.raises(ValueError, match="cannot be a tensor's name"):
        OffloadedWeightsLoader(save_folder=tmp_path)


@pytest.mark.parametrize("value", [3, torch.empty(2, device="meta"), torch.eye(2).to_sparse()])
def test_what_has_no_bytes_is_refused_before_any_write(tmp_path, value):
    with pytest.raises((TypeError, ValueError), match="odd is"):
        offload_state_dict(tmp_path, {"fine": torch.ones(1), "odd": value})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "entry",
    [
        *(None, [], {}, {"dtype": "float32"}, {"safetensors_file": 3}, {"safetensors_file": "a", "dtype": "load"}),
        *({"dtype": dtype, "shape": [1]} for dtype in ("object", "float", "qint8", ["int8"])),
        *({"dtype": "int8", "shape": shape} for shape in ([-1], [1.0], [True], "1", [2**40] * 2, [0, 2**70], [1] * 99)),
    ],
)
def test_a_damaged_entry_is_named(tmp_path, entry):
    (tmp_path / "index.json").write_text(json.dumps({"layer.w": entry}))
    with pytest.raises(ValueError, match=r"index\.json: The entry for 'layer\.w' is damaged"):
        OffloadedWeightsLoader(save_folder=tmp_path)


@pytest.mark.parametrize("text", [b"", b"[]", b'{"a":', b"[" * 100_000, b"\xff\x00\x01"], ids=range(5))
def test_a_damaged_index_is_named_and_not_written_over(tmp_path, text):
    (tmp_path / "index.json").write_bytes(text)
    with pytest.raises(ValueError, match=r"index\.json"):
        offload_state_dict(tmp_path, {"w": torch.ones(1)})
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [text]


def test_a_file_of_the_wrong_size_or_kind(tmp_path):
    (path := tmp_path / "w.dat").write_bytes(bytes(20))
    with pytest.raises(
        ValueError, match=rf"w is float32 \[1000000000000\], which takes 4000000000000 .* {path} has 20"
    ):
        load_offloaded_weight(path, {"dtype": "float32", "shape": [10**12]})
    path.unlink()
    with pytest.raises(FileNotFoundError, match="w is in the index"):
        load_offloaded_weight(path, {"dtype": "float32", "shape": []})
    os.mkfifo(path)
    with pytest.raises(ValueError, match="not a regular file"):
        load_offloaded_weight(path, {"dtype": "float32", "shape": []})


def test_checksums_survive_a_copy_and_find_a_changed_bit(tmp_path):
    for value in range(9):
        offload_state_dict(tmp_path / "first", {"w": torch.full((3,), value), "other": torch.ones(2)})
    folder = shutil.copytree(tmp_path / "first", tmp_path / "second")
    assert verify_offload_folder(folder) == []
    assert journal.read(folder)[1] <= 10
    (folder / "w.dat").write_bytes(b"\1" + (folder / "w.dat").read_bytes()[1:])
    with pytest.raises(ValueError, match=r"1 of the tensors .* w does not match"):
        verify_offload_folder(folder)


def test_a_write_neither_reads_nor_lists_what_is_there(tmp_path, monkeypatch):
    offload_state_dict(tmp_path, sample_tensors())
    for owner, name in ((journal, "read"), (json, "loads"), (os, "scandir"), (os, "listdir")):
        monkeypatch.setattr(owner, name, None)
    index = offload_weight(torch.ones(1), "new", tmp_path, {})
    monkeypatch.undo()
    save_offload_index(index, tmp_path)
    assert list(OffloadedWeightsLoader(save_folder=tmp_path)) == [*sample_tensors(), "new"]


def test_the_loader_joins_its_three_places(tmp_path, same, device, monkeypatch):
    stored = torch.randn(2, 2)
    save_file({"inner": stored, "plain": stored + 1}, tmp_path / "s.safetensors")
    index = offload_weight(stored + 2, "disk", tmp_path, offload_weight(stored, "both", tmp_path, {}))
    index["cast"] = {"safetensors_file": str(tmp_path / "s.safetensors"), "weight_name": "inner", "dtype": "float16"}
    index["plain"] = {"safetensors_file": "s.safetensors"}
    loader = OffloadedWeightsLoader({"both": (kept := torch.ones(1))}, tmp_path, index, device)
    assert loader["both"] is kept
    expected = {"disk": stored + 2, "cast": stored.half(), "plain": stored + 1}
    same(dict(loader), {"both": kept} | {name: tensor.to(device) for name, tensor in expected.items()})
    monkeypatch.setattr(mappings, "load_offloaded_weight", None)
    assert (len(loader), "disk" in loader, "absent" in loader, loader.get("absent")) == (4, True, False, None)
    with pytest.raises(ValueError, match="Give a"):
        OffloadedWeightsLoader()


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_safetensors_header_is_an_error_or_harmless(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "s.safetensors"
    save_file({"a": torch.ones(2, 3), "b": torch.zeros(5, dtype=torch.int16)}, path)
    whole, refused = path.read_bytes(), 0
    for _ in range(100):
        at = rng.randrange(len(whole) - 34)
        path.write_bytes(
            rng.choice([whole[:at], whole[:at] + rng.choice([b"9", b"-", b"[", b"\xff"]) + whole[at + 1 :]])
        )
        try:
            found = OffloadedWeightsLoader(index={"a": {"safetensors_file": str(path)}})["a"]
        except ValueError as error:
            refused += str(path) in str(error)
        else:
            assert found.tolist() == [[1] * 3] * 2
            refused += 1
    assert refused == 100


def test_prefixes_and_submodules():
    state = {"a.1": 0, "a.1.a": 1, "a.10": 2, "a.10.a": 3, "b.a.1": 4}
    assert extract_submodules_state_dict(state, ["b", "a.1"]) == {"b.a.1": 4, "a.1": 0, "a.1.a": 1}
    part = PrefixedDataset(state, "a.")
    assert dict(part) == {"1": 0, "1.a": 1, "10": 2, "10.a": 3}
    assert (len(part), "10" in part, "a.1" in part) == (4, True, False)
