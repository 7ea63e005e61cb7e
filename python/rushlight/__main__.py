"""`python -m rushlight build`: from a file of `torch.export.save` to an engine file."""

from __future__ import annotations

import argparse
import importlib
import logging
import sys
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rushlight

_NATIVE_COMMANDS = ("info", "graph", "bench", "check", "run")


class _BuildError(Exception):
    """Its message is all that the user needs."""


def _entry(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not (key and has_value):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m rushlight",
        description="Build engine files. The rushlight executable inspects and runs them.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"rushlight {rushlight.__version__}")
    summary = "lower a program that torch.export.save wrote, and save it as an engine file"
    build = parser.add_subparsers(dest="command", required=True).add_parser(
        "build", help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False
    )
    build.add_argument("program", type=Path, help="a .pt2 file; loading one can run its code")
    build.add_argument("-o", "--output", type=Path, help="by default, the program's name in .rush")
    build.add_argument(
        "--precision",
        choices=("fp32", "bf16", "fp16", "int8"),
        help="of the weights; by default the program's dtypes are kept",
    )
    build.add_argument(
        "--keep-fp32",
        action="append",
        default=[],
        metavar="GLOB",
        help="a module whose weights --precision leaves alone",
    )
    build.add_argument(
        "--fullgraph", action="store_true", help="fail if any operator would be left to PyTorch"
    )
    build.add_argument(
        "--metadata",
        type=_entry,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an entry to store in the engine",
    )
    build.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module first, for the operators or result classes that it registers",
    )
    return parser


class _FirstError(logging.Handler):
    """`torch.export.load` logs the real cause, and then raises that it has logged one."""

    error: BaseException | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.error = self.error or (record.exc_info[1] if record.exc_info else None)


def _load(path: Path) -> Any:
    import torch

    with path.open("rb") as file:
        # The end of a truncated archive may be that of another inside it.
        if not zipfile.is_zipfile(file) or zipfile.ZipFile(file).infolist()[0].header_offset:
            raise _BuildError(f"{path} is not a file of torch.export.save, or is truncated")
        names = [name.partition("/")[2] for name in zipfile.ZipFile(file).namelist()]
        if "data.pkl" in names:
            kind = "a TorchScript file" if "constants.pkl" in names else "a file of torch.save"
            raise _BuildError(f"{path} is {kind}; write the model with torch.export.save")
        file.seek(0)
        log, first = logging.getLogger("torch.export"), _FirstError()
        log.handlers, log.propagate = [first], False
        try:
            return torch.export.load(file)
        except Exception as error:
            cause = first.error or error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise _BuildError(
                f"PyTorch cannot load {path}: {cause}\n"
                "If it needs a package's operators or classes, name the module with --import."
            ) from error


def _build(options: argparse.Namespace) -> None:
    source: Path = options.program
    target: Path = options.output or source.with_suffix(".rush")
    if target.exists() and target.samefile(source):
        raise _BuildError(f"{target} is the program itself; choose another output with -o")
    for name in options.modules:
        importlib.import_module(name)
    engine = rushlight.lower(
        _load(source),
        precision=options.precision,
        keep_fp32=options.keep_fp32,
        fullgraph=options.fullgraph,
    )
    engine.save(target, metadata=dict(options.metadata))


def main(arguments: Sequence[str]) -> int:
    """Return 0 for success, 1 for failure, and 2 for wrong usage."""
    parser = _parser()
    if arguments and arguments[0] in _NATIVE_COMMANDS:
        parser.error(f"that is a command of the executable: run rushlight {arguments[0]}")
    options = parser.parse_args(arguments)
    with warnings.catch_warnings(record=True) as caught:
        try:
            _build(options)
        except (_BuildError, rushlight.Error, OSError, ImportError) as error:
            sys.stderr.write(f"rushlight: {error}\n")
            return 1
    for warning in caught:
        if warning.category is rushlight.Warning:
            sys.stderr.write(f"rushlight: warning: {warning.message}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
