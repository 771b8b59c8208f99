import json

import pytest


@pytest.fixture
def write(tmp_path):
    def write(content, name="data"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


TYPED_FORMS = ["jsonl", "json", "json under a key", "json columns", "parquet", "DataFrame", "Dataset", "DatasetDict"]


def _table_maker(form, write, tmp_path):
    pd = pytest.importorskip("pandas")

    def table(**columns):
        frame = pd.DataFrame(columns)
        rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
        texts = {
            "csv": frame.to_csv(index=False),
            "tsv": frame.to_csv(index=False, sep="\t"),
            "jsonl": "\n".join(map(json.dumps, rows)),
            "json": json.dumps(rows),
            "json under a key": json.dumps({"data": rows}),
            "json columns": json.dumps(columns),
        }
        if form in texts:
            return write(texts[form], f"table.{form.split()[0]}")
        if form in ("parquet", "xlsx"):
            path = tmp_path / f"table.{form}"
            (frame.to_parquet if form == "parquet" else frame.to_excel)(path, index=False)
            return path
        if form == "DataFrame":
            return frame
        datasets = pytest.importorskip("datasets")
        dataset = datasets.Dataset.from_dict(columns)
        return dataset if form == "Dataset" else datasets.DatasetDict(train=dataset)

    return table


@pytest.fixture(params=["csv", "tsv", "xlsx", *TYPED_FORMS])
def table(request, write, tmp_path):
    """Makes a table of the given columns. The test runs once for each form that a table can have."""
    return _table_maker(request.param, write, tmp_path)


@pytest.fixture(params=TYPED_FORMS)
def typed_table(request, write, tmp_path):
    """As `table`, for the forms whose cells may hold lists."""
    return _table_maker(request.param, write, tmp_path)
