"""Parsing the command line, and turning errors into messages."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from ..config.cards import CARDS
from ..errors import InputError, RewardError, RolloutError
from .evaluate import EVAL_DEFAULTS, EvalFlags, evaluate
from .merge import add_merge_flags, merge
from .options import add_flags, resolve_options, with_dashes
from .plan import PlanFlags, plan
from .train import train

_PROGRAM = "elbowroom-grpo"
_REQUIRED = ("model", "dataset", "reward")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `elbowroom-grpo` with `arguments`, or else with `sys.argv`, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _parser()
    namespace, unknown = parser.parse_known_args([with_dashes(argument) for argument in arguments])
    flags = vars(namespace)
    try:
        if (command := flags.pop("command")) in ("demo", "merge") and unknown:
            parser.error(f"{command} does not take {' '.join(unknown)}")
        if command == "demo":
            from .demo import demo

            demo(**flags)
        elif command == "merge":
            merge(**flags)
        elif command == "plan":
            plan_flags = _take(PlanFlags, flags)
            return plan(*resolve_options(flags, unknown, _REQUIRED[:1]), plan_flags)
        elif command == "eval":
            eval_flags = _take(EvalFlags, flags)
            evaluate(*resolve_options(flags, unknown, _REQUIRED, EVAL_DEFAULTS), eval_flags, flags.keys())
        else:
            train(*resolve_options(flags, unknown, _REQUIRED))
    except (RewardError, RolloutError) as error:
        if error.__cause__ is not None:  # The error is in the user's code, so they need its traceback.
            traceback.print_exception(error.__cause__)
        return _fail(error, 1)
    except (InputError, OSError) as error:
        return _fail(error, 2)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    return 0


def _take(flags_class: Any, flags: dict[str, Any]) -> Any:
    """Remove a command's own flags from the parsed ones, and return them as that dataclass."""
    return flags_class(**{field.name: flags.pop(field.name) for field in fields(flags_class)})


def _fail(error: object, status: int) -> int:
    print(f"{_PROGRAM}: error: {error}", *getattr(error, "__notes__", ()), file=sys.stderr)
    return status


def _parser() -> argparse.ArgumentParser:
    """Build the parser for all the commands."""
    parser = argparse.ArgumentParser(prog=_PROGRAM, description="Post-train a language model with GRPO.")
    commands = parser.add_subparsers(dest="command", required=True)
    usage = "%(prog)s [FILE.yaml] --model NAME --dataset FILE --reward NAME [options]"
    add_flags(
        commands.add_parser("train", help="train a model on your prompts and rewards", usage=usage, allow_abbrev=False)
    )
    planning = commands.add_parser(
        "plan",
        help="print how `train` would fit into --memory-budget or a GPU, and load no weights",
        usage="%(prog)s [FILE.yaml] --model NAME [--gpu CARD] [options]",
        allow_abbrev=False,
    )
    cards = ", ".join(card.name for card in CARDS)
    planning.add_argument("--gpu", metavar="CARD", help=f"Plan for this GPU: a size such as 24GiB, or one of {cards}.")
    planning.add_argument("--host-memory", metavar="SIZE", help="Plan for a machine with this much RAM, such as 64GiB.")
    planning.add_argument("--prompt-length", type=int, metavar="N", help="Default: the data's longest, or else 512.")
    planning.add_argument("--json", action="store_true", help="Print the plan as JSON.")
    add_flags(planning)
    scoring = commands.add_parser(
        "eval", help="score a model or an adapter with your rewards, or compare two", usage=usage, allow_abbrev=False
    )
    scoring.add_argument("--baseline", metavar="MODEL", help="Another model or adapter, to compare with.")
    scoring.add_argument("--pass-reward", metavar="NAME", help="The reward that pass@k goes by. Default: the first.")
    scoring.add_argument("--json", action="store_true", help="Print the scores as JSON.")
    add_flags(scoring)
    add_merge_flags(commands.add_parser("merge", help="merge an adapter into its base, to make a plain model's folder"))
    demo = commands.add_parser("demo", help="train a small model on a small task, in a few minutes on a CPU")
    demo.add_argument("--output-dir", default="demo-output", metavar="DIR", help="default: %(default)s")
    demo.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    return parser
