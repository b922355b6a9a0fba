"""The forms in which rows and files give images, and what is refused."""

import base64
import io
import json
import random
import struct
import zlib
from pathlib import Path

import numpy
import pytest
from PIL import Image

from elbowroom.grpo_replay import InputError
from elbowroom.grpo_replay.cli.main import main
from elbowroom.grpo_replay.data.image_reader import ImageReader
from elbowroom.grpo_replay.data.pictures import open_picture
from elbowroom.grpo_replay.data.prompts import PromptCodec

CHAT = [{"role": "system", "content": "look"}, {"role": "user", "content": "what?"}]


def encoded(picture, file_format="PNG", **options):
    picture.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def with_block(**block):
    text = {"type": "text", "text": "what?", "image": None}
    return [CHAT[0], {"role": "user", "content": [{"type": "image", "text": None, **block}, text]}]


@pytest.fixture
def codec_for(vision):
    def make(family):
        processor = vision.make_processor(family)
        reader = ImageReader(vision.make_model(family).config, processor.tokenizer, processor, None)
        return PromptCodec(processor.tokenizer, None, None, images=reader)

    return make


@pytest.fixture
def shown(monkeypatch):
    """The pictures that the processor gets."""
    pictures, read = [], ImageReader.read
    monkeypatch.setattr(
        ImageReader, "read", lambda self, text, given: pictures.append(given) or read(self, text, given)
    )
    return pictures


def test_every_form_of_a_row_gives_one_prompt(codec_for, vision, tmp_path):
    codec, picture = codec_for("qwen3_vl"), vision.picture(0)
    (path := tmp_path / "a picture.PNG").write_bytes(data := encoded(picture))
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    (no_suffix := tmp_path / "0001").write_bytes(data)
    sources = [picture, path, str(path), data, {"bytes": data, "path": "gone.png"}, numpy.asarray(picture)]
    sources += [url, str(no_suffix)]
    rows = [{"prompt": CHAT, "image": source} for source in sources]
    rows += [
        {"prompt": CHAT, "images": [str(path)], "image": "text"},
        {"prompt": CHAT, "images": [], "image": picture},
        {"prompt": with_block(image=None), "image": picture},
    ]
    rows += [{"prompt": with_block(**block)} for block in ({"image": picture}, {"path": str(path)}, {"url": url})]
    (prompt,) = {codec.read_images(row) for row in rows}
    assert codec._tokenizer.decode(prompt.token_ids).startswith("s:look<end_of_utterance>u:<|vision_start|><image>")
    assert prompt != codec.read_images({"prompt": CHAT, "image": picture.transpose(Image.FLIP_LEFT_RIGHT)})
    assert CHAT[1]["content"] == "what?"


def test_pictures_look_as_a_viewer_shows_them(vision):
    picture, exif = vision.picture(0), Image.Exif()
    exif[0x0112] = 6
    assert open_picture(encoded(picture, exif=exif)).tobytes() == picture.transpose(Image.ROTATE_270).tobytes()
    colours = {
        (255, 255, 255): encoded(Image.new("RGBA", (2, 2), (0, 0, 0, 0))),
        (128, 128, 128): encoded(Image.new("I;16", (2, 2), 128 * 257 + 9)),
        (64, 64, 64): encoded(Image.new("I", (2, 2), 64 * 257 + 9), "PPM"),
        (0, 255, 255): encoded(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "TIFF"),
        (255, 0, 0): encoded(Image.new("RGB", (2, 2), "red").convert("P"), "GIF"),
    }
    assert [open_picture(data).getpixel((0, 0)) for data in colours.values()] == list(colours)


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "GIF", "BMP", "WEBP"])
def test_a_damaged_file_opens_or_is_refused(vision, file_format):
    rng, data = random.Random(0), encoded(vision.picture(0), file_format)
    for _ in range(100):
        damaged = bytearray(data[: rng.choice([len(data), rng.randrange(len(data))])] or b"?")
        damaged[rng.randrange(min(len(damaged), 60))] = rng.randrange(256)
        try:
            assert open_picture(bytes(damaged)).mode == "RGB"
        except InputError as error:
            assert "cannot be used" in str(error)  # noqa: PT017


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_sizes_that_are_worked_out_bound_the_real_ones(codec_for, family):
    codec, rng = codec_for(family), random.Random(0)
    for _ in range(20):
        pictures = [Image.new("RGB", (rng.randint(4, 90), rng.randint(4, 90))) for _ in range(rng.randint(1, 2))]
        row, size = {"prompt": CHAT, "images": pictures}, codec.image_reader.size_of(pictures)
        prompt = codec.read_images(row)
        assert len(prompt.token_ids) <= len(codec.encode(row).token_ids) + size.tokens
        assert prompt.images.pixels["pixel_values"].numel() == size.patches * 3 * 16 * (2 if "qwen" in family else 1)


def huge_png():
    """Its header claims 9,000 by 9,000 pixels, and it has none."""
    data, header = encoded(Image.new("1", (1, 1))), b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 1, 0, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": ["gone.png"]}, "'gone.png' cannot be used: there is no such file"),
        ({"images": [encoded(Image.effect_noise((50, 50), 50))[:200]]}, "cannot be used: image file is truncated"),
        ({"images": [huge_png()]}, "9000 x 9000 pixels, and the limit is 67,108,864"),
        ({"images": ["https://example.invalid/a.png"]}, "does not download"),
        ({"images": None, "image": "https://example.invalid/a"}, "does not download"),
        ({"images": [Image.new("F", (4, 4), 0.5)]}, "32 bits a pixel"),
        ({"images": [7]}, "it is a int"),
        ({"images": [Image.new("RGB", (32, 32))] * 9}, "leaves no room"),
        ({"prompt": "what?"}, "must be chat messages"),
        ({"prompt": with_block(), "images": []}, "1 empty image blocks, and its columns have 0"),
        ({"prompt": [{"role": "user", "content": "<image> what?"}]}, "has <image> 2 times"),
        ({"prompt": [{"role": "user", "content": [{"type": "video"}]}]}, "neither text nor an image"),
    ],
)
def test_a_bad_image_is_named_with_its_row_before_the_model_loads(make_viewer, vision, monkeypatch, change, message):
    monkeypatch.setattr("elbowroom.grpo_replay.trainer.trainer.load_policy", None)
    rows = vision.rows(120)
    rows[110] |= change
    with pytest.raises(InputError, match=f"Row 110 of `train_dataset`: .*{message}"):
        make_viewer(rows=rows)


def test_an_image_that_datasets_cannot_decode_is_named(make_viewer, vision):
    datasets = pytest.importorskip("datasets")
    images = [{"bytes": data, "path": None} for data in (encoded(vision.picture(0)), b"no picture")]
    rows = datasets.Dataset.from_dict({"prompt": [CHAT] * 2, "image": images}).cast_column("image", datasets.Image())
    with pytest.raises(InputError, match="Row 1 of `train_dataset` cannot be read"):
        make_viewer(rows=rows)


def test_a_column_of_text_named_image_stays_data(make_trainer, make_viewer, shown):
    seen = set()

    def reward(image):
        return seen.update(image) or [0] * len(image)

    make_trainer(reward=reward, rows=[{"prompt": CHAT, "image": "gone.png"}]).train()
    make_viewer(reward=reward, rows=[{"prompt": CHAT, "image": "python:3.11"}]).train()
    assert (seen, shown) == ({"gone.png", "python:3.11"}, [])


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "blocks.jsonl", "rows.parquet", "no flag.csv"])
def test_the_command_line_reads_images_beside_its_data(vision, tmp_path, monkeypatch, shown, name, caplog):
    monkeypatch.chdir(tmp_path)
    Path("data/photos").mkdir(parents=True)
    Path("data/photos/1.png").write_bytes(data := encoded(vision.picture(0)))
    flags = ["--image-column", "Image"] if name in ("rows.csv", "rows.jsonl") else ["--as-chat"]
    if name.endswith("parquet"):
        datasets = pytest.importorskip("datasets")
        datasets.Dataset.from_list([{"prompt": "what?", "image": {"bytes": data, "path": "1.png"}}]).to_parquet(
            f"data/{name}"
        )
    elif name.endswith("csv"):
        Path("data", name).write_text("Prompt,Image\nwhat?, photos/1.png\nand now?,\n")
    else:
        row = (
            {"prompt": with_block(path="photos/1.png")}
            if "blocks" in name
            else {"prompt": "?", "Image": ["photos/1.png"]}
        )
        Path("data", name).write_text(json.dumps(row))
    options = f"--model {vision.save('gemma3', tmp_path / 'model')} --reward length(target=3) --use-cpu --max-steps 2"
    options += " --max-completion-length 4 --output-dir out --log-completions --logging-steps 1"
    assert main(["train", *options.split(), "--dataset", f"data/{name}", *flags]) == 0
    if name == "no flag.csv":
        assert (shown, "add --image-column image" in caplog.text) == ([], True)
    else:
        assert {picture.tobytes() for (picture,) in shown} == {vision.picture(0).tobytes()}
        assert '{"type": "image"}' in Path("out/completions.jsonl").read_text()
