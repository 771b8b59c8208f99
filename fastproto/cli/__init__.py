"""The `fastproto` program. Each command's file has `add_arguments` and `run`, and no logic of its own."""

import argparse
import sys
import warnings
from collections.abc import Sequence

import fastproto
from fastproto.backends import BackendError
from fastproto.cli import evaluate, info, sample, train


def _tell(kind: str, message: object) -> None:
    """Messages quote users' files, whose control characters must not reach the terminal."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(message))
    print(f"fastproto: {kind}: {text}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("fastproto", description="Fast attention-based prototypical networks.")
    parser.add_argument("--version", action="version", version=f"fastproto {fastproto.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (train, evaluate, info, sample):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
            args.run(args)
    except OSError as error:
        _tell("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 1
    except (ValueError, BackendError) as error:
        _tell("error", error)
        return 1
    except KeyboardInterrupt:
        _tell("error", "interrupted")
        return 130
    return 0
