"""Train a model, and save it as a checkpoint folder."""

import argparse
import dataclasses

from fastproto.cli.file_flags import add_files
from fastproto.cli.models import add_model
from fastproto.cli.options import add_episodes, add_option, defaults_of, keywords_for
from fastproto.cli.spelling import flag_of
from fastproto.settings.names import ABLATIONS
from fastproto.settings.training import TrainingConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = defaults_of(TrainingConfig)
    parser.add_argument("--out", required=True, metavar="DIR", help="the checkpoint folder to write")
    add_model(parser, "hatt by default", "hatt")
    for ablation in dict.fromkeys(name for names in ABLATIONS.values() for name in names):
        text = f"an ablation of {', '.join(model for model, names in ABLATIONS.items() if ablation in names)}"
        parser.add_argument(flag_of(f"no_{ablation}"), action="append_const", dest="off", const=ablation, help=text)
    text = "the most tokens read of a sentence (40, or a pretrained encoder's own limit)"
    parser.add_argument("--max-length", type=int, metavar="N", help=text)
    add_episodes(parser, defaults)
    parser.add_argument("--val", metavar="FILE", help="data to report 5-way accuracy on")
    add_files(parser, "val")
    for field in dataclasses.fields(TrainingConfig):
        if field.metadata["help"]:
            add_option(parser, defaults, field.name, field.metadata["help"], field.metadata["parse"])


def run(args: argparse.Namespace) -> None:
    from fastproto.cli.files import in_chosen_classes, input_paths, other_options, read_data
    from fastproto.data.outputs import check_apart
    from fastproto.data.reading import read_with
    from fastproto.episodes import distributed, train
    from fastproto.episodes.training.run_folder import files_of_run

    check_apart(files_of_run(args.out), input_paths(args))
    keywords = keywords_for(TrainingConfig, args)
    val = None if args.val is None else read_with(other_options(args), args.val)
    settings = dict.fromkeys(args.off or [], False)
    if args.max_length is not None:
        settings["max_length"] = args.max_length
    (examples,) = in_chosen_classes(args, read_data(args))
    with distributed.joined(args.device) as for_this_process:
        train(examples, val=val, settings=settings, **keywords | for_this_process)
    if distributed.is_first():
        print(f"saved {args.out}")
