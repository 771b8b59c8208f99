"""Train a model, and save it as a checkpoint folder."""

import argparse

from fastproto.cli.options import add_option, add_shared, examples_of, keywords_for, layout_of
from fastproto.data.reading import read_with
from fastproto.episodes import processes
from fastproto.episodes.training import RECIPES, train
from fastproto.models import MODELS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="DIR", help="the checkpoint folder to write")
    parser.add_argument("--model", choices=MODELS, default="hatt", help="(hatt)")
    parser.add_argument(
        "--vectors", metavar="FILE", help="GloVe, word2vec or FewRel JSON; by default learnt from scratch"
    )
    parser.add_argument("--encoder", metavar="NAME_OR_FOLDER", help="a Hugging Face model, in place of the CNN")
    add_option(parser, train, "finetune", "train that encoder too")
    add_option(parser, train, "encoder_learning_rate", "its first rate, of AdamW")
    for name, text in [("steps", "training steps"), ("batch", "episodes a step")]:
        defaults = ", ".join(f"{model} {getattr(recipe, name)}" for model, recipe in RECIPES.items())
        parser.add_argument(f"--{name}", type=int, metavar="N", help=f"{text} ({defaults})")
    for switch in dict.fromkeys(name for model in MODELS.values() for name in model.switches()):
        text = f"an ablation of {', '.join(name for name, model in MODELS.items() if switch in model.switches())}"
        parser.add_argument(
            f"--no-{switch.replace('_', '-')}", action="append_const", dest="off", const=switch, help=text
        )
    add_shared(parser, train)
    add_option(parser, train, "learning_rate", "the first rate of SGD")
    add_option(parser, train, "max_grad_norm", "clip gradients to this norm; 0 for none")
    parser.add_argument(
        "--max-length", type=int, metavar="N", help="tokens a sentence (40, or a pretrained encoder's own)"
    )
    parser.add_argument("--val", metavar="FILE", help="data to report accuracy on")
    parser.add_argument("--val-split", metavar="NAME", help="as --split, for that file")
    add_option(parser, train, "val_every", "steps between reports")
    add_option(parser, train, "val_episodes", "episodes a report")
    add_option(parser, train, "val_noise", "as --noise, for the reports")
    text = "the weights of the last step, or those that did best on --val (last)"
    parser.add_argument("--keep", choices=["last", "best"], default="last", help=text)
    add_option(parser, train, "save_every", "steps between saves; 0 saves at the end alone")
    add_option(parser, train, "resume", "continue the run that --out holds, with the same arguments")
    add_option(parser, train, "overwrite", "replace the checkpoint that --out holds")


def run(args: argparse.Namespace) -> None:
    keywords = keywords_for(train, args)
    keywords["val"] = None if args.val is None else read_with(layout_of(args, "val_split"), args.val)
    settings = dict.fromkeys(args.off or [], False) | (
        {} if args.max_length is None else {"max_length": args.max_length}
    )
    (examples,) = examples_of(args)
    with processes.joined(args.device) as team:
        train(examples, settings=settings, **keywords | team)
    if processes.is_first():
        print(f"saved {args.out}")
