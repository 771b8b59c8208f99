"""Rank the examples whose labels are most likely wrong, and find duplicates and classes that overlap."""

import argparse
import dataclasses
import json
import logging

from fastproto.cli.file_flags import add_files
from fastproto.cli.options import add_running, add_source, keywords_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "labelled texts, vectors or images; several files are pooled"
    parser.add_argument("data", nargs="+", metavar="DATA", help=text)
    parser.add_argument("--out", metavar="FILE", help="every example, most doubtful first: .csv, .tsv, .jsonl or .json")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    parser.add_argument("--json", action="store_true", help="print all findings as one JSON object")
    add_source(parser, with_shortlist=False)
    add_files(parser, None)
    add_running(parser)


def run(args: argparse.Namespace) -> None:
    from fastproto.cli.files import claiming, read_data
    from fastproto.data.writing import write_rows
    from fastproto.episodes import audit

    with claiming(args, args.out):
        found = audit(read_data(args), **keywords_for(audit, args))
        if args.out is not None:
            count = write_rows(args.out, found.suspects)
            logging.getLogger("fastproto").info(f"wrote {count} rows to {args.out}")
    print(json.dumps(dataclasses.asdict(found)) if args.json else found)
