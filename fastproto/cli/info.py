"""Show which back ends will run here, and why."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    from fastproto.diagnostics.info import describe

    print(describe())
