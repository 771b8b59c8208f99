"""A head on image features: trained on the digits 0 to 4, and tested on 5 to 9. Needs scikit-learn, for its images."""

import torch
from sklearn.datasets import load_digits

from fastproto.episodes import EpisodeSampler
from fastproto.models import HATTHead

digits = load_digits()
features = torch.tensor(digits.data, dtype=torch.float32) / 16  # pixels; put your backbone's (images, D) here
labels = torch.tensor(digits.target)
seen = labels < 5

torch.manual_seed(0)
head = HATTHead(dim=features.shape[1], shots=5)
optimizer = torch.optim.Adam(head.parameters(), 1e-3)
training = features[seen]
sampler = EpisodeSampler(labels[seen], way=5, shot=5)
for step in range(100):
    support, query, truth = sampler.sample(4, start=4 * step)  # row numbers, for four episodes
    logits = head(training[support], training[query])
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), truth.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()

support, query, truth = EpisodeSampler(labels[~seen], way=5, shot=5).sample(200)
with torch.no_grad():
    logits = head.eval()(features[~seen][support], features[~seen][query])
print(f"accuracy {(logits.argmax(-1) == truth).float().mean():.1%} on digits that it never saw")
