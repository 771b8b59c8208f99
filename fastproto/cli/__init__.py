"""The `fastproto` program. Each command's file has `add_arguments` and `run`, and no logic of its own.

Parsing must not import PyTorch, so a command imports the library inside `run`.
"""

import argparse
import sys
from collections.abc import Sequence

import fastproto
from fastproto.cli import audit, bench, check, compare, evaluate, explain, fit, info, predict, sample, suggest, train
from fastproto.cli.options import refuse_repeats, with_lists_joined

_MODULES = (fit, predict, suggest, evaluate, audit, train, compare, explain, bench, info, check, sample)
COMMANDS = {module.__name__.rpartition(".")[2]: module for module in _MODULES}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fastproto", description="Fast attention-based prototypical networks.")
    parser.add_argument("--version", action="version", version=f"fastproto {fastproto.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        refuse_repeats(command)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(with_lists_joined(sys.argv[1:] if argv is None else argv))
    from fastproto.cli.running import run

    return run(args)
