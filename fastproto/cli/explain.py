"""Draw a model's attention weights in one episode, as an HTML page."""

import argparse
import logging

from fastproto.cli.file_flags import add_files
from fastproto.cli.options import add_episodes, add_source, keywords_for
from fastproto.settings.names import EXPLAIN_DEFAULTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="FILE", help="the page to write, such as episode.html")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    add_source(parser, with_shortlist=False)
    add_episodes(parser, EXPLAIN_DEFAULTS)
    add_files(parser, None, with_classes=True)


def run(args: argparse.Namespace) -> None:
    from fastproto.cli.files import in_chosen_classes, input_paths, read_data
    from fastproto.data.outputs import check_apart, claiming_file
    from fastproto.data.writing import write_text
    from fastproto.episodes import explain

    check_apart([args.out], input_paths(args))
    with claiming_file(args.out, args.overwrite):
        (examples,) = in_chosen_classes(args, read_data(args))
        keywords = keywords_for(explain, args)
        del keywords["progress"]
        write_text(args.out, explain(examples, **keywords))
    logging.getLogger("fastproto").info(f"wrote {args.out}")
