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


HEADS = {"ProtoHead": proto_head, "HATTHead": hatt_head}


def head_logit(head, shots, q):
    return HEADS[type(head).__name__](head, shots, q)


def model_logit(model, shots, q):
    """`shots` and `q` are token states."""
    return head_logit(model.head, [s.relu().amax(0) for s in shots], q.relu().amax(0))


def logits(logit, classes, queries):
    missing = torch.tensor(-torch.inf, dtype=torch.float64)
    return torch.stack([torch.stack([logit(shots, q) if shots else missing for shots in classes]) for q in queries])
