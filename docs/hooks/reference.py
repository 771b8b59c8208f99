"""Generates the manual's reference from the source: a page for each public module, and one of all flags."""

import contextlib
import importlib
import inspect
import io
import json
import pkgutil

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from fastproto import cli

MODULES = ["fastproto", "fastproto.models", "fastproto.episodes", "fastproto.data", "fastproto.compat"]
# The methods and properties that are for users. The package's parts call the others on each other.
METHODS = {
    *("forward", "prepare", "loss", "explain", "encode", "tokenize", "embed", "states", "settings", "precision"),
    *("attention", "topk", "search", "select", "sample", "split", "step", "catch_up", "caught_up"),
    *(
        "fit",
        "partial_fit",
        "remove",
        "forget",
        "suggest",
        "calibrate",
        "summary",
        "classify",
        "classify_stream",
        "predict",
        "predict_proba",
    ),
    *("predict_proba", "score", "save", "load", "model_", "latex", "markdown", "as_text", "from_examples", "to"),
}


def _public_names(module: str) -> dict[str, str]:
    """Each name as users write it, and the path at which the source declares it."""
    declaring = "fastproto.api" if module == "fastproto" else module
    names = {f"{module}.{name}": f"{declaring}.{name}" for name in importlib.import_module(declaring).__all__}
    if module == "fastproto":  # this one is imported on first use
        names["fastproto.FewShotClassifier"] = "fastproto.classifier.estimator.FewShotClassifier"
    return names


def _filters(name: str) -> list[str]:
    """Leaves out what is private, and a class's undocumented methods."""
    found = pkgutil.resolve_name(name)
    members = vars(found) if inspect.isclass(found) else {}
    methods = {key for key, x in members.items() if inspect.isfunction(x) or isinstance(x, property | classmethod)}
    return ["!^_", *(f"!^{method}$" for method in sorted(methods - METHODS))]


def _page_of_module(module: str) -> str:
    parts = [f"# `{module}`", importlib.import_module(module).__doc__ or ""]
    for name, path in _public_names(module).items():
        options = {"heading": name, "toc_label": name.rpartition(".")[2], "filters": _filters(name)}
        parts.append(f"::: {path}\n    options: {json.dumps(options)}")
    return "\n\n".join(parts)


def _help_of(command: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    return printed.getvalue()


def _page_of_flags() -> str:
    parts = ["# Flags", "This is the help of each command. [Commands](../commands.md) explains how they work."]
    parts += [f"## fastproto {command}\n\n```text\n{_help_of(command)}```" for command in cli.COMMANDS]
    return "\n\n".join(parts)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    files.append(File.generated(config, "reference/flags.md", content=_page_of_flags()))
    for module in MODULES:
        files.append(File.generated(config, f"reference/{module}.md", content=_page_of_module(module)))
    return files
