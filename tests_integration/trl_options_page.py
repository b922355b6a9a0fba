"""Writes docs/trl-options.md from the table of TRL's options: `python tests_integration/trl_options_page.py`."""

import textwrap
from itertools import groupby
from pathlib import Path

from elbowroom.grpo_replay.config import trl_options

PAGE = Path(__file__).parents[1] / "docs/trl-options.md"
TEXT = """# TRL's options

```python
GRPOConfig("out", loss_type="vespo")  # Implemented: it means what it does in TRL.
GRPOConfig("out", use_liger_kernel=True)  # Needless: the trainer says so once, and goes on.
GRPOConfig("out", deepspeed="zero3.json")  # Refused: one error names every such option, and what to do.
```

Each option of TRL 1.20's `GRPOConfig` is of one of these kinds. [Moving from TRL](from-trl.md) has the older
spellings, and the cases where results differ. This page is written by `tests_integration/trl_options_page.py`.

## Implemented

`help(GRPOConfig)` describes each.

{implemented}

## Needless

These only tune TRL's speed or memory, or do nothing in its GRPO trainer.

| Options | Why |
|---|---|
{needless}

## Refused

The result would differ. Each is accepted at its default.

| Option | What to do |
|---|---|
{refused}
"""


def names(options):
    return ", ".join(f"`{name}`" for name in options)


def rows(options):
    groups = groupby(options, lambda name: options[name].note)
    return "\n".join(f"| {names(group)} | {note} |" for note, group in groups)


def page():
    return TEXT.format(
        implemented=textwrap.fill(names(trl_options.IMPLEMENTED), 120),
        needless=rows(trl_options.NEEDLESS),
        refused=rows(trl_options.REFUSED),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
