"""The command line: `jaxmeta show` and `jaxmeta diff`."""

import argparse
import io
import os
import sys
import traceback
from collections.abc import Iterable, Sequence

from jax.sharding import AbstractMesh

from ._check.comparison import compare, ignored_fields
from ._check.report import FIELDS, in_full
from ._check.values.closeness import as_tolerance
from ._files.encodings.decoding import format_label
from ._files.encodings.registry import all_namings, find_encoded
from ._files.errors import reading
from ._files.formats.json.writer import to_json
from ._files.reading import whole_source
from ._files.source import ReadOptions, Source
from ._meta.errors import MetaError, printable
from ._meta.graph import GraphMeta
from ._meta.tree import TreeMeta
from ._port.stored_values import StoredValues
from ._show.summary import summary

SAME, DIFFERENT, FAILED = 0, 1, 2
# Trainers keep whole configs and pictures there.
_METADATA_SHOWN = 500
_DECODE_HELP = "take each quantized weight as one tensor of floats"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        text, status = _show(options) if options.command == "show" else _diff(options)
    except MetaError as error:
        _warn(str(error))
        return FAILED
    except KeyboardInterrupt:
        return 130
    except Exception:
        # Python's own status for a crash is 1, which a script would take for "different".
        traceback.print_exc()
        return FAILED
    try:
        print(text, flush=True)
    except OSError as error:
        # Python would complain again as it flushed at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            _warn(f"cannot write the output: {error.strerror}")
            return FAILED
    return status


def _warn(text: str) -> None:
    print(f"jaxmeta: {printable(text)}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxmeta",
        description="Looks into checkpoints and graphs. Only diff --values reads their weights.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    add = commands.add_parser("show", help="list a checkpoint's or a graph's tensors").add_argument
    add("path", help="a file, a folder or hf://org/model")
    add("--depth", type=int, metavar="N", help="fold what lies deeper than N keys")
    add("--fold", action="store_true", help="give repeated layers one row")
    add("--sort", choices=["bytes"], help="put the largest first")
    add("--json", action="store_true", help="print jaxmeta's JSON")
    add("--ops", action="store_true", help="list a graph's operations")
    add("--fsdp", type=int, metavar="N", help="give the bytes per device over N devices")
    add("--decode", action="store_true", help=_DECODE_HELP)
    add("--signature", metavar="NAME", help="the SavedModel signature to read")

    purpose = "compare two checkpoints; the status is 0 if they agree, 1 if not, 2 on an error"
    add = commands.add_parser("diff", help=purpose, description=purpose).add_argument
    add("expected", metavar="A", help="the expected side")
    add("found", metavar="B", help="the found side")
    add("--strict", action="store_true", help="also compare weak types and containers")
    add("--subset", action="store_true", help="allow extra tensors in B")
    add("--decode", action="store_true", help=_DECODE_HELP)
    add("--values", action="store_true", help="also compare the numbers, a part at a time")
    add("--rtol", type=float, default=0, metavar="R", help="allow floats to differ by R times A's")
    add("--atol", type=float, default=0, metavar="A", help="allow floats to differ by this more")
    for flag, metavar, meaning in (
        ("--ignore", "FIELD", f"leave out one of: {', '.join(FIELDS)}"),
        ("--skip", "GLOB", "leave out the paths that match"),
        ("--rename", "OLD=NEW", "change a path or a prefix in B; OLD= strips the prefix"),
    ):
        add(flag, action="append", default=[], metavar=metavar, help=f"{meaning} (repeatable)")
    return parser


def _with_progress(shards: Sequence[str]) -> Iterable[str]:
    from rich.console import Console
    from rich.progress import track

    if not sys.stderr.isatty():
        return shards
    return track(shards, "reading shards", console=Console(stderr=True), transient=True)


def _open(
    path: str, *, decode: bool, signature: str | None = None, needs_graph: bool = False
) -> Source:
    options = ReadOptions(signature, _with_progress, needs_graph=needs_graph)
    source = whole_source(path, options, decode=decode)
    if source.has_adapter_beside:
        _warn(f"{path} holds a model and an adapter, and this is the model alone")
    return source


def _tree_of(source: Source) -> TreeMeta:
    with reading(source.address):
        return source.tree()


def _notes_on_packing(source: Source) -> list[str]:
    weights = find_encoded(source.tensors, all_namings())
    if not weights:
        return []
    is_packed = any(weight.naming.is_quantized for weight in weights)
    counted = "packed words and scales" if is_packed else "their parts"
    return [
        printable(
            f"{len(weights):,} of the weights are stored in {format_label(source, weights)}, "
            f"so this counts {counted}; --decode shows the weights"
        )
    ]


def _metadata_lines(source: Source) -> list[str]:
    lines = []
    for key, text in source.metadata.items():
        line = f"metadata {key}: {text}"
        if len(line) > _METADATA_SHOWN:
            line = f"{line[:_METADATA_SHOWN]}... ({len(text):,} characters)"
        lines.append(printable(line))
    return lines


def _show(options: argparse.Namespace) -> tuple[str, int]:
    if options.ops and options.fsdp is not None:
        raise MetaError("--fsdp splits tensors, so it does not go with --ops")
    if options.json and options.depth is not None:
        raise MetaError("--depth folds a table, so it does not go with --json")
    if options.json and (options.fold or options.sort):
        raise MetaError("--fold and --sort arrange a table, so they do not go with --json")
    source = _open(
        options.path, decode=options.decode, signature=options.signature, needs_graph=options.ops
    )
    tree = _tree_of(source)
    graph = source.structure if isinstance(source.structure, GraphMeta) else None
    if options.ops and graph is None:
        raise MetaError(f"--ops needs a graph, and {options.path} holds only tensors")
    shown = graph if graph and (options.ops or options.json) else tree
    if options.fsdp is not None:
        shown = _spread(tree, options.fsdp)
    if options.json:
        return to_json(shown).rstrip(), SAME
    lines = []
    if graph:
        for label, ends in (("input", graph.inputs), ("output", graph.outputs)):
            lines += [
                f"{label} {meta.replace(name=path or meta.name)}" for path, meta in ends.items()
            ]
    table = summary(shown, depth=options.depth, fold=options.fold, sort=options.sort)
    lines += [str(table), *_notes_on_packing(source)]
    lines += _metadata_lines(source)
    return "\n".join(lines), SAME


def _spread(tree: TreeMeta, devices: int) -> TreeMeta:
    """`tree` under FSDP alone. What cannot be split stays whole, and the summary calls it out."""
    if not 1 <= devices < 2**31:
        raise MetaError(f"--fsdp is a number of devices, found {devices}")
    unplaced = tree.map(lambda meta: meta.replace(sharding=None))
    return unplaced.shard(AbstractMesh((devices,), ("fsdp",)), fsdp="fsdp", max_replicated=2**256)


def _diff(options: argparse.Namespace) -> tuple[str, int]:
    rename = {}
    for pair in options.rename:
        old, equals, new = pair.partition("=")
        if not equals:
            raise MetaError(f"--rename takes OLD=NEW, found {pair!r}")
        rename[old.rstrip("./")] = new.rstrip("./")
    tolerance = as_tolerance(options.rtol, options.atol)
    if any(tolerance) and not options.values:
        raise MetaError("--rtol and --atol go with --values")
    first = _open(options.expected, decode=options.decode)
    second = _open(options.found, decode=options.decode)
    stored = StoredValues(first, second, tolerance) if options.values else None
    expected, other = stored.trees if stored else (_tree_of(first), _tree_of(second))
    if not expected and not other:
        _warn("neither side holds a tensor, so nothing was compared")
    if unknown := sum(meta.dtype is None for _, meta in expected.items()):
        _warn(f"A gives no dtype for {unknown:,} of its tensors, so any dtype agrees with those")
    ignored = ignored_fields(field for fields in options.ignore for field in fields.split(","))
    found = compare(
        expected,
        other,
        strict=options.strict,
        ignore=(*ignored, "extra") if options.subset else ignored,
        skip=tuple(options.skip),
        rename=rename or None,
        add_values=stored.add_to if stored else None,
    )
    if stored and stored.unseen:
        _warn(f"the text of strings is not compared, as in {stored.unseen[0]}")
    if found:
        for source in (first, second):
            for note in _notes_on_packing(source):
                _warn(f"in {source.address}, {note}")
    return in_full(found), DIFFERENT if found else SAME


if __name__ == "__main__":
    sys.exit(main())
