"""Writes an episode's attention weights as HTML. Every text of the user's goes through `_text`."""

import html
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from fastproto.data.examples import Example
from fastproto.data.text import printable
from fastproto.models import Explanation

_MOST_TOKENS = 256  # of a sentence that are shown
_MOST_CROSSED_TOKENS = 48  # on each side of a table of cross-attention
_WORDS = "230,120,0"
_BLUE = "0,114,178"
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Attention in one episode</title>
<style>
body { font: 15px/1.6 system-ui, sans-serif; color: #222; background: white; max-width: 70rem; margin: 1rem auto;
       padding: 0 1rem }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; border-top: 1px solid #ccc; padding-top: .8rem }
h3 { font-size: 1rem; margin: .8rem 0 .2rem }
table { border-collapse: collapse } td, th { padding: 1px 8px 1px 0; text-align: left; vertical-align: top }
span { unicode-bidi: isolate; border-radius: 3px }
.head { font-weight: bold; border-bottom: 2px solid } .tail { font-weight: bold; border-bottom: 2px dotted }
.bar { width: 7rem; white-space: nowrap; padding: 0 .3rem } .note { color: #666 }
.cross { font-size: 11px; line-height: 1.1 } .cross td { width: 13px; padding: 0; border: 1px solid #eee }
.cross th { font-weight: normal; text-align: right; padding: 0 4px 0 0 }
.cross tr:first-child th { vertical-align: bottom; padding: 0 0 4px }
.cross tr:first-child span { writing-mode: vertical-rl; transform: rotate(180deg) }
.features { display: flex; width: 50rem; max-width: 70vw; height: 1.3rem } .features i { flex: 1 }
</style>"""


class Episode(NamedTuple):
    """Its sentences have the tokens that the encoder read."""

    model: str
    classes: list[str]
    support: list[list[Example]]
    queries: list[Example]
    truth: list[int]
    logit_scale: float


def page(episode: Episode, weights: Explanation) -> str:
    legend = ["Each query is followed by the probability of each class, and by the shots of its answer."]
    if episode.queries[0].head is not None:
        legend.append('Entities: <span class="head">head</span> and <span class="tail">tail</span>.')
    if weights.query_words is not None:
        legend.append("The darker a word, the more it weighs in its sentence.")
    if weights.instance is not None:
        legend.append("The bar beside a shot is its weight for that query.")
    parts = [_HEAD, f"<h1>{_text(episode.model)}: {len(episode.classes)}-way episode</h1>"]
    parts.append(f'<p class="note">{" ".join(legend)}</p>')
    for number in range(len(episode.queries)):
        parts += _query_section(episode, weights, number)
    if weights.feature is not None:
        parts += _feature_section(episode, weights.feature)
    return "\n".join([*parts, "</html>\n"])


def _text(text: str) -> str:
    return html.escape(printable(text))


def _shade(colour: str, strength: float) -> str:
    return f'style="background: rgba({colour},{strength:.2f})"'


def _bar(share: float) -> str:
    fill = f"linear-gradient(to right, rgba({_BLUE},.35) {share:.1%}, #f3f3f3 0)"
    return f'<td><div class="bar" style="background: {fill}">{share:.0%}</div></td>'


def _sentence(example: Example, weights: Tensor | None) -> str:
    spans = []
    for position, token in enumerate(example.tokens[:_MOST_TOKENS]):
        entities = {"head": example.head, "tail": example.tail}
        roles = " ".join(role for role, span in entities.items() if span and span[0] <= position < span[1])
        attributes = f' class="{roles}"' if roles else ""
        if weights is not None and position < len(weights):
            weight = float(weights[position])
            attributes += f' title="{weight:.3f}" {_shade(_WORDS, 0.8 * weight / float(weights.max()))}'
        spans.append(f"<span{attributes}>{_text(token)}</span>")
    return " ".join(spans) + " …" * (len(example.tokens[: _MOST_TOKENS + 1]) > _MOST_TOKENS)


def _query_section(episode: Episode, weights: Explanation, query: int) -> Iterator[str]:
    probabilities = (episode.logit_scale * weights.logits[query]).softmax(-1)
    answer = int(probabilities.argmax())
    truth = episode.truth[query]
    verdict = "right" if answer == truth else f"wrongly taken for {_text(episode.classes[answer])}"
    yield f"<h2>Query {query + 1}, of {_text(episode.classes[truth])}: {verdict}</h2>"
    words = None if weights.query_words is None else weights.query_words[query]
    yield f"<p>{_sentence(episode.queries[query], words)}</p><table>"
    for name, probability in zip(episode.classes, probabilities.tolist(), strict=True):
        yield f"<tr>{_bar(probability)}<td>{_text(name)}</td></tr>"
    yield "</table>"
    for shown in dict.fromkeys([answer, truth]):
        yield from _shots(episode, weights, query, shown)
    if weights.cross is not None:
        cross = weights.cross[query, answer]
        shot = int(cross.sum((0, 2)).argmax())
        yield "<h3>Cross-attention from the query's words, down the side, to the shot that they attend to most</h3>"
        yield from _cross_table(episode.queries[query], episode.support[answer][shot], cross[:, shot])


def _shots(episode: Episode, weights: Explanation, query: int, shown: int) -> Iterator[str]:
    name = episode.classes[shown]
    yield f"<h3>Shots of {_text(name)}</h3><table>"
    for shot, example in enumerate(episode.support[shown]):
        bar = "" if weights.instance is None else _bar(float(weights.instance[query, shown, shot]))
        words = None if weights.support_words is None else weights.support_words[shown, shot]
        remark = "" if example.label == name else f"noise: {example.label}" if example.label else "description"
        note = f' <span class="note">({_text(remark)})</span>' if remark else ""
        yield f"<tr>{bar}<td>{_sentence(example, words)}{note}</td></tr>"
    yield "</table>"


def _cross_table(query: Example, shot: Example, weights: Tensor) -> Iterator[str]:
    columns = shot.tokens[:_MOST_CROSSED_TOKENS]
    strengths = (weights / weights.max()).tolist()
    yield '<table class="cross"><tr><th></th>' + "".join(f"<th><span>{_text(x)}</span></th>" for x in columns) + "</tr>"
    for token, row in zip(query.tokens[:_MOST_CROSSED_TOKENS], strengths, strict=False):
        cells = "".join(f"<td {_shade(_BLUE, strength)}></td>" for strength in row[: len(columns)])
        yield f"<tr><th>{_text(token)}</th>{cells}</tr>"
    yield "</table>"


def _feature_section(episode: Episode, scores: Tensor) -> Iterator[str]:
    yield "<h2>Feature attention</h2>"
    yield '<p class="note">The darker a feature, the more it counts for that class.</p><table>'
    strengths = scores / scores.max().clamp(min=1e-30)
    for name, row in zip(episode.classes, strengths.tolist(), strict=True):
        cells = "".join(f"<i {_shade(_BLUE, strength)}></i>" for strength in row)
        yield f'<tr><th>{_text(name)}</th><td><div class="features">{cells}</div></td></tr>'
    yield "</table>"
