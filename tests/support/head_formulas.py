"""The formulas of the heads from the literature, loop by loop. Each takes a list of shots for each class.

All classes have shots here.
"""

import torch


def unit(x):
    return x / x.norm() if x.any() else x


def mean(vectors):
    return sum(vectors) / len(vectors)


def table(entry, rows, columns):
    return torch.stack([torch.stack([entry(row, column) for column in columns]) for row in rows])


def cosine(a, b):
    return unit(a) @ unit(b)


def distance(a, b):
    return (a - b) @ (a - b)


def transformed(head, classes, queries):
    def everything():
        return [x for shots in classes for x in shots] + queries

    def applied(function):
        return [[function(x) for x in shots] for shots in classes], [function(x) for x in queries]

    if getattr(head, "power", 1) != 1 and all((x >= 0).all() for x in everything()):
        classes, queries = applied(lambda x: (x + 1e-6) ** head.power)
    if head.normalize:
        classes, queries = applied(unit)
    if getattr(head, "centre", False):
        centre = mean(everything())
        classes, queries = applied(lambda x: unit(x - centre) if head.normalize else x - centre)
    return classes, queries


def cosine_head(head, classes, queries):
    return head.scale * table(cosine, queries, [mean(shots) for shots in classes])


def logistic_head(head, classes, queries):
    """By Newton's method."""
    N, D = len(classes), len(queries[0])
    total = sum(map(len, classes))
    penalty = head.ridge * torch.cat([torch.ones(D), torch.zeros(1)]).double().repeat(N)
    theta = torch.zeros(N * (D + 1)).double()
    for _ in range(25):
        gradient, hessian = penalty * theta, penalty.diag()
        for label, shots in enumerate(classes):
            weight = total / (N * len(shots)) if head.balanced else 1
            for shot in shots:
                x = torch.cat([shot, shot.new_ones(1)])
                p = (theta.view(N, -1) @ x).softmax(0)
                gradient = gradient + weight * torch.kron(p - torch.eye(N)[label], x)
                hessian = hessian + weight * torch.kron(p.diag() - p.outer(p), x.outer(x))
        theta = theta - torch.linalg.pinv(hessian, hermitian=True, rtol=1e-12) @ gradient
    return table(lambda q, row: row[:-1] @ q + row[-1], queries, theta.view(N, -1))


def mahalanobis_head(head, classes, queries):
    def covariance(vectors):
        centre = mean(vectors)
        return sum((x - centre).outer(x - centre) for x in vectors) / max(1, len(vectors) - 1)

    def logit(q, shots):
        own = len(shots) / (len(shots) + 1)
        matrix = own * covariance(shots) + (1 - own) * shared + head.ridge * torch.eye(len(q), dtype=q.dtype)
        return -(q - mean(shots)) @ matrix.inverse() @ (q - mean(shots))

    shared = covariance([x for shots in classes for x in shots])
    return table(logit, queries, classes)


def rectified(head, classes, queries):
    shift = mean([x for shots in classes for x in shots]) - mean(queries) if head.shift else 0
    means = [mean(shots) for shots in classes]
    members = [list(shots) for shots in classes]
    for q in queries:
        members[max(range(len(means)), key=lambda n: cosine(q + shift, means[n]))].append(q + shift)
    prototypes = []
    for centre, vectors in zip(means, members, strict=True):
        weights = [(head.sharpness * cosine(x, centre)).exp() for x in vectors]
        prototypes.append(sum(w * x for w, x in zip(weights, vectors, strict=True)) / sum(weights))
    return prototypes


def bd_cspn_head(head, classes, queries):
    return head.scale * table(cosine, queries, rectified(head, classes, queries))


def laplacian_shot_head(head, classes, queries):
    own = -head.scale * table(distance, queries, rectified(head, classes, queries))
    apart = table(distance, queries, queries).tolist()
    numbers = range(len(queries))
    nearest = [sorted((j for j in numbers if j != i), key=apart[i].__getitem__)[: head.neighbours] for i in numbers]
    logits = own
    for _ in range(head.steps):
        logits = torch.stack([own[i] + head.weight * sum(logits[j].softmax(0) for j in nearest[i]) for i in numbers])
    return logits


def pt_map_head(head, classes, queries):
    Q, N = len(queries), len(classes)
    prototypes = [mean(shots) for shots in classes]
    offsets = torch.zeros(N).double()
    for _ in range(head.steps + 1):
        closeness = -head.scale * table(distance, queries, prototypes)
        for _ in range(head.sinkhorn_steps if Q >= N else 0):
            offsets = offsets + (Q / N / (closeness + offsets).softmax(1).sum(0)).log()
        plan = (closeness + offsets).softmax(1)
        for n, shots in enumerate(classes):
            total = sum(shots) + sum(plan[i, n] * q for i, q in enumerate(queries))
            prototypes[n] = prototypes[n] + head.rate * (total / (len(shots) + plan[:, n].sum()) - prototypes[n])
    return closeness + offsets


def tim_head(head, classes, queries):
    """By autograd and PyTorch's Adam."""

    def entropy(p):
        return -(p * p.log()).sum(-1) if head.alpha == 1 else (1 - (p**head.alpha).sum(-1)) / (head.alpha - 1)

    def logits(vectors):
        return (
            head.scale * torch.stack([unit(x.detach()) for x in vectors]) @ torch.stack(list(map(unit, prototypes))).T
        )

    prototypes = [mean(shots).detach().requires_grad_() for shots in classes]
    optimizer = torch.optim.Adam(prototypes, head.rate)
    for _ in range(head.steps):
        errors = [-logs[n] for n, shots in enumerate(classes) for logs in logits(shots).log_softmax(1)]
        p = logits(queries).softmax(1)
        loss = mean(errors) + head.conditional_weight * entropy(p).mean()
        if len(queries) >= len(classes):
            loss = loss - head.marginal_weight * entropy(p.mean(0))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return logits(queries).detach()


FORMULAS = {
    "CosineHead": cosine_head,
    "LogisticHead": logistic_head,
    "MahalanobisHead": mahalanobis_head,
    "BDCSPNHead": bd_cspn_head,
    "LaplacianShotHead": laplacian_shot_head,
    "PTMAPHead": pt_map_head,
    "TIMHead": tim_head,
}


def logits_by_loops(head, support, query, mask=None):
    """(N, K, D), (Q, D), (N, K) → (Q, N), in float64."""
    kept = torch.ones(support.shape[:2]).bool() if mask is None else mask.bool()
    classes = [list(shots[keep].double()) for shots, keep in zip(support, kept, strict=True) if keep.any()]
    logits = torch.full((len(query), len(support)), -torch.inf, dtype=torch.float64)
    logits[:, kept.any(-1)] = FORMULAS[type(head).__name__](head, *transformed(head, classes, list(query.double())))
    return logits
