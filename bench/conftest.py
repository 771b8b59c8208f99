import pytest

from bench.options import add_options


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser.getgroup("fastproto").addoption)
