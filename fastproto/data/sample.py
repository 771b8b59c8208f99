"""A small synthetic data set, for trying the commands. Its accuracy says nothing about real text.

A class is an action done to a kind of thing. Every sentence also holds the action and thing of another class, so a
model must learn which words are synonyms and which of them stand by the entities.
"""

import itertools
import random

from fastproto.data.examples import Example

ACTIONS = {
    "made": "built made created",
    "bought": "bought purchased acquired",
    "sold": "sold auctioned traded",
    "mended": "mended repaired restored",
    "found": "found discovered spotted",
    "lost": "lost mislaid abandoned",
    "praised": "praised admired applauded",
    "painted": "painted sketched drew",
    "hid": "hid concealed buried",
    "cleaned": "cleaned washed polished",
}
THINGS = {
    "vehicle": "boat wagon bicycle",
    "instrument": "violin drum flute",
    "furniture": "chair table cupboard",
    "tool": "hammer spade chisel",
}
ACTORS = ["baker", "pilot", "farmer", "tailor", "sailor", "teacher", "miner", "clerk"]
FILLERS = ["yesterday", "today", "finally", "quietly", "apparently", "once", "twice", "again"]
TEST_CLASSES = 10


def synthetic_sample(per_class: int = 60, seed: int = 0) -> tuple[list[Example], list[Example]]:
    """30 classes to train on, and 10 others to test on."""
    rng = random.Random(seed)
    classes = list(itertools.product(ACTIONS, THINGS))
    rng.shuffle(classes)

    def clause(action: str, thing: str) -> list[str]:
        verb = rng.choice(ACTIONS[action].split())
        noun = rng.choice(THINGS[thing].split())
        return ["the", rng.choice(ACTORS), verb, "a", noun, *rng.sample(FILLERS, rng.randrange(3))]

    def sentence(action: str, thing: str) -> Example:
        own = clause(action, thing)
        other = clause(*rng.choice(classes))
        own_comes_first = rng.random() < 0.5
        tokens = [*own, "while", *other] if own_comes_first else [*other, "while", *own]
        start = 0 if own_comes_first else len(other) + 1
        return Example((*tokens, "."), f"{action}-{thing}", (start + 1, start + 2), (start + 4, start + 5))

    examples = [sentence(*pair) for pair in classes for _ in range(per_class)]
    return examples[TEST_CLASSES * per_class :], examples[: TEST_CLASSES * per_class]
