"""Pick the unlabelled rows that are most worth labelling, as a table to fill in for `fit --add`."""

import argparse
import dataclasses
import logging

from fastproto.cli.file_flags import add_files
from fastproto.cli.models import add_model, model_names
from fastproto.cli.options import add_running
from fastproto.settings.labelling import SUGGESTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="POOL", help="texts, vectors or images, in any format that --format lists")
    parser.add_argument("--classifier", required=True, metavar="FILE", help="one that `fastproto fit` saved")
    parser.add_argument("--count", type=int, default=SUGGESTIONS, metavar="N", help=f"rows to pick ({SUGGESTIONS})")
    text = "columns of POOL to copy into the output, such as an id"
    parser.add_argument("--keep-columns", nargs="+", action="extend", metavar="NAME", help=text)
    text = ".csv, .tsv, .jsonl or .json, which you may save again as any table; by default CSV on standard output"
    parser.add_argument("--out", metavar="FILE", help=text)
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    parser.add_argument("--encoder", metavar="NAME_OR_FOLDER", help="where the classifier's encoder has moved")
    add_model(parser, "only a classifier with a model of your own needs it", unlisted=model_names())
    parser.set_defaults(checkpoint=None, shortlist=None)
    add_files(parser, None)
    add_running(parser)


def run(args: argparse.Namespace) -> None:
    from fastproto.cli.files import claiming, load_classifier, main_options
    from fastproto.data.formats.tables.label_sheet import for_spreadsheets, with_kept_cells
    from fastproto.data.reading import stream_queries
    from fastproto.data.writing import write_rows

    with claiming(args, args.out):
        classifier = load_classifier(args.classifier, args)
        kept = tuple(name for names in args.keep_columns or [] for name in names.split(","))
        columns = classifier.snapshot().contents.columns
        pool = list(
            stream_queries(args.data, dataclasses.replace(main_options(args), keep_columns=kept, remembered=columns))
        )
        rows = classifier.suggest([row.query for row in pool] if kept else pool, args.count)
        if not rows:
            raise ValueError(f"every row of {args.data} is an example already")
        if kept:
            rows = [with_kept_cells(row, pool[row["row"] - 1].cells) for row in rows]
        is_table = args.out is not None and not args.out.lower().endswith((".json", ".jsonl", ".ndjson"))
        count = write_rows(args.out, for_spreadsheets(rows) if is_table else rows)
    if args.out is not None:
        logging.getLogger("fastproto").info(f"wrote {count} rows to {args.out}; fill in its column 'label'")
