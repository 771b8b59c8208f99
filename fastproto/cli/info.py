"""Show which back ends will run here, and why."""

import argparse

from fastproto.diagnostics.info import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    print(describe())
