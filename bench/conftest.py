from pathlib import Path

import pytest

from bench.options import add_options


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser.getgroup("fastproto").addoption)
    parser.addoption("--rows", type=Path, metavar="FILE", help="keep the rows so far in this JSON file")
