"""Each model's formulas, loop by loop, on one episode. Classes are lists of their real shots."""

import torch
from torch.nn import functional


def token_states(encoder, words, head, tail):
    """One sentence, without padding: (T, dim) before ReLU."""
    tokens = []
    for j, word in enumerate(words):
        positions = [
            table.weight[j - start + encoder.max_length]
            for table, start in zip(encoder.positions, (head, tail), strict=False)
        ]
        tokens.append(torch.cat([encoder.words.weight[word], *positions]))
    weight, bias = encoder.conv.weight, encoder.conv.bias
    taps = [
        [weight[:, :, w] @ tokens[t + w - 1] for w in range(3) if 0 <= t + w - 1 < len(tokens)]
        for t in range(len(tokens))
    ]
    return torch.stack([bias + sum(terms) for terms in taps])


def feature_scores(module, shots):
    if module is None:
        return 1
    K, groups = module.shots, []
    for first in range(0, len(shots), K):
        image = torch.stack([shots[(first + k) % len(shots)] for k in range(K)])[None, None]
        hidden = functional.conv2d(image, module.conv1.weight, module.conv1.bias, padding=(K // 2, 0)).relu()
        hidden = functional.conv2d(hidden, module.conv2.weight, module.conv2.bias, padding=(K // 2, 0)).relu()
        groups.append(
            functional.conv2d(hidden, module.conv_final.weight, module.conv_final.bias, (K, 1)).relu()[0, 0, 0]
        )
    return sum(groups) / len(groups)


def mixed(scores, vectors):
    return sum(weight * vector for weight, vector in zip(torch.stack(scores).softmax(0), vectors, strict=True))


def proto_head(head, shots, q):
    return -(q - sum(shots) / len(shots)).square().sum()


def hatt_head(head, shots, q):
    g = head.project
    prototype = sum(shots) / len(shots) if g is None else mixed([(g(q) * g(s)).tanh().sum() for s in shots], shots)
    return -(feature_scores(head.features, shots) * (q - prototype).square()).sum()


def context_head(head, shots, q):
    scale = len(q) ** -0.5 if head.scale is None else head.scale
    return proto_head(head, [mixed([scale * (s @ other) for other in shots], shots) for s in shots], q)


def hapn_head(head, shots, q, feature_shots=None):
    prototype = sum(shots) / len(shots)
    if head.cross is not None:
        f = head.project
        prototype = mixed([head.cross(joined(f(s), f(q))).tanh().sum() for s in shots], shots)
    return -(feature_scores(head.features, feature_shots or shots) * (q - prototype).square()).sum()


def joined(a, b):
    return torch.cat([a, b, (a - b).abs(), a * b])


def hapn(model, shots, q):
    def vector(states):
        if model.word_scores is None:
            return states.relu().amax(0)
        layer, _, u = model.word_scores
        return mixed([layer(h).tanh() @ u.weight[0] for h in states.relu()], states.relu())

    return hapn_head(model.head, [vector(s) for s in shots], vector(q), [s.relu().amax(0) for s in shots])


def lstm_states(weights, tokens):
    w_input, w_hidden, b_input, b_hidden = weights
    h = c = w_hidden.new_zeros(w_hidden.shape[1])
    for x in tokens:
        i, f, g, o = (w_input @ x + b_input + w_hidden @ h + b_hidden).chunk(4)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        yield h


def mlman(model, shots, q):
    """The logit, and each shot's ‖s_k − s‖²."""

    def summary(sentence, others):
        attend = model.settings["cross_attention"]
        contexts = [mixed([x @ y for y in others], others) if attend else 0 * x for x in sentence]
        tokens = [model.project(joined(x, context)).relu() for x, context in zip(sentence, contexts, strict=True)]
        forwards = list(lstm_states(model.lstm.all_weights[0], tokens))
        backwards = list(lstm_states(model.lstm.all_weights[1], tokens[::-1]))[::-1]
        states = torch.cat([torch.stack(forwards), torch.stack(backwards)], 1)
        return torch.cat([states.amax(0), states.mean(0)])

    def m(a, b):
        return model.compare(torch.cat([a, b]))[0]

    query, vectors = summary(q, torch.cat(shots)), [summary(s, q) for s in shots]
    prototype = mixed([m(query, s) * model.settings["instance_attention"] for s in vectors], vectors)
    return m(query, prototype), [(s - prototype).square().sum() for s in vectors]


HEADS = {"ProtoHead": proto_head, "HATTHead": hatt_head, "ContextAttentionHead": context_head, "HAPNHead": hapn_head}


def head_logit(head, shots, q):
    return HEADS[type(head).__name__](head, shots, q)


def model_logit(model, shots, q):
    """`shots` and `q` are token states."""
    if model.name == "mlman":
        return mlman(model, shots, q)[0]
    if model.name == "hapn":
        return hapn(model, shots, q)
    return head_logit(model.head, [s.relu().amax(0) for s in shots], q.relu().amax(0))


def logits(logit, classes, queries):
    missing = torch.tensor(-torch.inf, dtype=torch.float64)
    return torch.stack([torch.stack([logit(shots, q) if shots else missing for shots in classes]) for q in queries])
