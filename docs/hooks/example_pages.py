"""Gives each file in examples/ a page, so that the manual's links to them work in the built site too."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

LANGUAGES = {".py": "python", ".csv": "text"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in sorted(Path(config.docs_dir).with_name("examples").iterdir()):
        if path.suffix in LANGUAGES:
            page = f"# examples/{path.name}\n\n```{LANGUAGES[path.suffix]}\n{path.read_text(encoding='utf-8')}```\n"
            files.append(File.generated(config, f"examples/{path.name}.md", content=page))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """The word `tutorial` after a block's language tells the tests to run it, and MkDocs does not know it."""
    with_links = re.sub(r"\]\(\.\./examples/([\w.]+)\)", r"](examples/\1.md)", markdown)
    return with_links.replace("```sh tutorial\n", "```sh\n")
