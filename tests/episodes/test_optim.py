import copy

import pytest
import torch

from fastproto.episodes import LazySGD


def network(sparse):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(9, 3, sparse=sparse), torch.nn.Linear(3, 1))


def run(model, optimizer, steps):
    for step in steps:
        words = torch.randint(8, (5,), generator=torch.Generator().manual_seed(step))
        if isinstance(optimizer, LazySGD):
            optimizer.catch_up(words.unique())
        optimizer.param_groups[0]["lr"] = 0.05 / (1 + step)
        optimizer.zero_grad()
        optimizer.step(lambda words=words: model(words).square().sum().backward())


@pytest.mark.parametrize("sparse", [True, False])
def test_it_equals_sgd(sparse):
    lazy, plain = network(sparse), network(False)
    optimizer = LazySGD(lazy.parameters(), 0.1, 0.3, table=lazy[0].weight)
    run(lazy, optimizer, range(6))
    run(plain, torch.optim.SGD(plain.parameters(), 0.1, weight_decay=0.3), range(6))
    assert torch.equal(lazy[0].weight[8], network(False)[0].weight[8]) == sparse  # no step read this row
    optimizer.catch_up()
    torch.testing.assert_close(lazy.state_dict(), plain.state_dict())


def test_its_state_dict_keeps_every_bit():
    first = network(True)
    optimizer = LazySGD(first.parameters(), 0.1, 0.3, table=first[0].weight)
    run(first, optimizer, range(3))
    second = copy.deepcopy(first)
    twin = LazySGD(second.parameters(), 1, table=second[0].weight)
    twin.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(twin.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    for model, each in [(first, optimizer), (second, twin)]:
        run(model, each, range(3, 6))
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_the_table_must_be_among_the_parameters():
    with pytest.raises(ValueError, match="table must be one of params"):
        LazySGD(network(True).parameters(), 0.1, table=network(True)[0].weight)
