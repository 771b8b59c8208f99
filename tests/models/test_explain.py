"""The weights of `explain` are those that made the logits, and its page keeps text as text."""

import dataclasses
from html.parser import HTMLParser

import pytest
import torch

from fastproto import reference
from fastproto.data import Vocabulary, synthetic_sample
from fastproto.episodes import explain
from fastproto.models import MODELS

EXAMPLES, _ = synthetic_sample(per_class=6)
VOCABULARY = Vocabulary.from_examples(EXAMPLES)
SENTENCES = VOCABULARY.encode(EXAMPLES)
SUPPORT = SENTENCES.select(torch.arange(15).view(3, 5))
QUERY = SENTENCES.select(torch.arange(20, 24))


def built(name, **settings):
    torch.manual_seed(0)
    return MODELS[name](VOCABULARY, dim=16, **settings).eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "settings", "fields"),
    [
        ("proto", {}, ""),
        ("catt", {}, "instance"),
        ("hatt", {}, "instance feature"),
        ("hatt", {"instance_attention": False}, "feature"),
        ("hapn", {}, "instance feature support_words query_words"),
        ("hapn", {"word_attention": False, "feature_attention": False}, "instance"),
        ("mlman", {}, "instance cross"),
        ("mlman", {"instance_attention": False, "cross_attention": False}, ""),
    ],
)
def test_a_model_gives_the_weights_that_it_has(name, settings, fields):
    model = built(name, **settings)
    found = model.explain(SUPPORT, QUERY)
    assert [field for field, x in found._asdict().items() if x is not None] == ["logits", *fields.split()]
    torch.testing.assert_close(found.logits, model(SUPPORT, QUERY))


def test_hapns_weights_give_its_logits():
    model = built("hapn")
    found = model.explain(SUPPORT, QUERY, torch.arange(5).expand(3, 5) < 4)
    shots = (found.support_words.unsqueeze(-1) * model.encoder.states(SUPPORT).relu()).sum(-2)
    queries = (found.query_words.unsqueeze(-1) * model.encoder.states(QUERY).relu()).sum(-2)
    prototypes = (found.instance.unsqueeze(-1) * shots).sum(-2)
    torch.testing.assert_close(-(found.feature * (queries.unsqueeze(1) - prototypes) ** 2).sum(-1), found.logits)


def test_mlmans_cross_attention_gives_its_context():
    model = built("mlman")
    shots, queries = model.encode(SUPPORT), model.encode(QUERY)
    expected, _ = reference.cross_attention(
        queries.states.unsqueeze(1), shots.states.flatten(1, 2), queries.mask.unsqueeze(1), shots.mask.flatten(1)
    )
    context = torch.einsum("qnakb,nkbd->qnad", model.explain(SUPPORT, QUERY).cross, shots.states)
    torch.testing.assert_close(context, expected, atol=1e-4, rtol=1e-4)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.names = set()
        self.text = ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(("name", "section"), [("hapn", "Feature attention"), ("mlman", "Cross-attention")])
def test_markup_in_words_and_labels_stays_text(name, section):
    word = '"><script src=x>&amp;'
    marked = [dataclasses.replace(x, tokens=(word, *x.tokens[1:]), label=f"<img src=x>{x.label}") for x in EXAMPLES]
    descriptions = {example.label: "<iframe>" for example in marked}
    page = Page(explain(marked, built(name), shot=4, noise=0.5, descriptions=descriptions))
    assert not page.names & {"script", "img", "iframe", "src", "href"}
    assert all(text in page.text for text in [word, "(noise: <img src=x>", "(description)", "Query 5", section])
