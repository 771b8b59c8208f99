"""Classifies texts by the labelled rows of your own CSV, with no training. Needs the `encoders` extra.

python examples/classify_csv.py examples/tickets.csv "My parcel is two weeks late"
"""

import argparse

from fastproto import FewShotClassifier
from fastproto.data import read_examples

parser = argparse.ArgumentParser(description="Classifies texts by the labelled rows of a CSV file.")
parser.add_argument("examples", help="a table with a column of texts and a column of labels")
parser.add_argument("texts", nargs="+")
args = parser.parse_args()

try:
    examples = read_examples(args.examples)
except (OSError, ValueError) as error:
    parser.error(str(error))
classifier = FewShotClassifier().fit([x.text for x in examples], [x.label for x in examples])
for text, chances in zip(args.texts, classifier.predict_proba(args.texts), strict=True):
    print(f"{text!r}: {str(classifier.classes_[chances.argmax()])!r} ({chances.max():.0%})")
