"""Records what the installed jaxmeta exports and stores: python release_record.py FOLDER

Run it on a release, into tests/data/COMMIT. test_releases.py holds later code to the record, so
what is here may grow, and must not change.
"""

import collections
import contextlib
import dataclasses
import inspect
import io
import json
import pickle
import re
import sys
from pathlib import Path

import numpy as np
from jax import NamedSharding, P
from jax.sharding import AbstractMesh, AxisType

import jaxmeta as jm
from jaxmeta import QuantParams, TensorMeta, TreeMeta, strategies
from jaxmeta.__main__ import main

PROTOCOLS = ("__len__", "__iter__", "__contains__", "__getitem__")


def metas():
    """A meta of every kind, which between them use every field."""
    mesh = AbstractMesh((4, 2), ("data", "model"), (AxisType.Explicit, AxisType.Auto))
    offloaded = NamedSharding(mesh, P(("data", "model")), memory_kind="pinned_host")
    quant = QuantParams(
        np.float16([[0.5, 0.25]]),
        np.int8([[1, -2]]),
        bits=4,
        axis=1,
        block_size=2,
        narrow=True,
        rounding="half_away",
    )
    tensors = {
        "plain": TensorMeta((2, 3), "bfloat16"),
        "open": TensorMeta(("batch", ..., None, "2*n + 1"), None, name="x"),
        "unranked": TensorMeta(None, "string"),
        "weak": TensorMeta((), "int32", weak_type=True, const=True),
        "sharded": TensorMeta((8, 2), "f32", sharding=NamedSharding(mesh, P("data", "model"))),
        "offloaded": TensorMeta((8,), "float8_e4m3fn", sharding=offloaded),
        "blocked": TensorMeta((1, 3, 2, 2), "float32", layout="NC4HW4"),
        "quantized": TensorMeta((1, 4), "int8", quant=quant),
        "described": TensorMeta(
            ("n",), "int4", quant=QuantParams(TensorMeta(("n",), "f16"), axis=0)
        ),
    }
    nested = [(tensors["plain"], None), collections.OrderedDict(b=tensors["weak"], a={1: 0})]
    x, y = tensors["open"], tensors["quantized"].replace(name="y")
    inner = jm.OperationMeta([x, None], [y], name="inner", type="Quantize", order=0)
    body = jm.GraphMeta([x], [y], [inner], name="body")
    outer = jm.OperationMeta([x], [y], name="outer", type="If", order=3, subgraphs=[body])
    return tensors | {
        "key": TensorMeta((), "key<fry>"),
        "quant": quant,
        "tree": TreeMeta(tensors | {"nested": nested, "mode": "train", "flag": True}),
        "operation": outer,
        "graph": jm.GraphMeta({"x": x}, y, [outer], constants={"w": tensors["weak"]}, name="g"),
    }


def reports():
    """A `Diff`, one of its mismatches, and the error that holds it."""
    known = metas()
    rows = TensorMeta(("n",), "int32")
    expected = {"a": rows, "b": rows, "c": known["sharded"], "d": known["quantized"]}
    found = {
        "a": np.zeros(2, "int32"),
        "b": np.zeros(3, "int64"),
        "c": known["sharded"].replace(sharding=known["offloaded"].sharding),
        "e": known["plain"],
    }
    difference = jm.diff(expected, found)
    error = jm.MismatchError(str(difference), difference)
    return {"diff": difference, "mismatch": difference[0], "error": error}


def parameters_of(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_")
    ]


def members_of(cls):
    """Each public member's parameters, or `None` for one that is not called."""
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    return {
        name: parameters_of(member) if inspect.isfunction(member := getattr(cls, name, 0)) else None
        for name in (*dir(cls), *fields)
        if (not name.startswith("_") and not hasattr(ValueError, name)) or name in PROTOCOLS
    }


def interface():
    """The parameters of everything public, by name."""
    public = {name: getattr(jm, name) for name in jm.__all__}
    public |= {f"strategies.{name}": getattr(strategies, name) for name in strategies.__all__}
    found = {}
    for name, value in public.items():
        is_plain_error = name in ("MetaError", "ReadError")
        found[name] = None if is_plain_error else parameters_of(value)
        if inspect.isclass(value):
            found |= {f"{name}.{member}": x for member, x in members_of(value).items()}
    return found


def flags():
    """Each command's flags, with the placeholder of any that takes a value."""
    found = {}
    for command in ("show", "diff"):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([command, "--help"])
        found[command] = re.findall(r"\[(--[^]]+)\]", " ".join(text.getvalue().split()))
    return found


def record(folder):
    entries = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in interface().items())
    (folder / "interface.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
    (folder / "flags.json").write_text(json.dumps(flags(), indent=2) + "\n")
    texts = {name: jm.to_json(value) for name, value in metas().items()}
    (folder / "texts.json").write_text(json.dumps(texts, indent=2) + "\n")
    values = metas() | reports()
    # 7d9f348 pickled a key's dtype by the name of a module that is private to JAX, and moves.
    (folder / "key.pickle").write_bytes(pickle.dumps(values.pop("key")))
    (folder / "values.pickle").write_bytes(pickle.dumps(values))
    (folder / "diff.txt").write_text(f"{reports()['diff']}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
