"""Records what the installed jaxmeta exports and stores: python release_record.py FOLDER

Run it on a release, into tests/data/COMMIT, with Python 3.11: its older JAX writes pickles that
newer ones open. test_releases.py holds later code to the record, so what is here may grow, and
must not change.
"""

import collections
import contextlib
import dataclasses
import inspect
import io
import json
import math
import pickle
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import ml_dtypes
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


def version_2_metas():
    """Metas that JSON version 1 cannot hold. The plain ones have one new feature each."""
    rows = TensorMeta(("n", 4), "float32", name="x")

    def counted(flops):
        return jm.OperationMeta([rows], [rows], name="f", type="Mul", order=0, flops=flops)

    plain = {
        "variadic": TensorMeta(("*batch", "n", 3), "float32"),
        "int_bounds": TensorMeta(("n",), "int32", bounds=(0, 50256)),
        "widest_bounds": TensorMeta((), "uint64", bounds=(2**63 + 1, 2**64 - 1)),
        "float_bounds": TensorMeta((2,), "bfloat16", bounds=(-0.1, 2.5)),
        "open_bounds": TensorMeta((2,), "float16", bounds=(None, 1)),
        "infinite_bounds": TensorMeta((2,), "float32", bounds=(-np.inf, np.inf)),
        "array_bounds": TensorMeta((2, 2), "float32", bounds=([[-np.inf, 0], [1, 2]], [3, 4.5])),
        "int_array_bounds": TensorMeta(("n", 2), "int8", bounds=(0, [3, 7])),
        "quantized_bounds": TensorMeta((4,), "int8", quant=QuantParams(0.5), bounds=(-1.5, 6)),
        "flops": counted(2**70),
        "symbolic_flops": counted("8*n"),
        "unknown_flops": counted(None),
    }
    return plain | {
        "bounded_tree": TreeMeta({"old": rows, "new": [plain["array_bounds"], plain["variadic"]]}),
        "counted_graph": jm.GraphMeta([rows], [rows], [plain["symbolic_flops"]], name="g"),
    }


def rules():
    """A rule of every kind, which between them use every field."""
    return {
        "rename": jm.Rule("a.weight", "a/kernel"),
        "variables": jm.Rule("{*p}.{x}.weight", "{*p}/{x}/kernel", "o i ... -> ... i o"),
        "stack": jm.Rule("h.{l}.w", "w", "o i -> l i o"),
        "unstack": jm.Rule("w", "h/{l}/w", "l d -> d"),
        "computed": jm.Rule("h.{3*c + j}.w", "w", "d -> c j d"),
        "join": jm.Rule(["gate", "up"], "mlp", "f d -> d (f + f)"),
        "split": jm.Rule("qk", ["q", "k"], "(h k + g k) d -> d h k, d g k", sizes={"k": 2}),
        "pad": jm.Rule("embed", "embed", "v d -> (v + _) d", sizes={"_": 2}),
        "repeat": jm.Rule("k", "k", "(g k) d -> d (g rep) k", sizes={"rep": 2, "k": 2}),
        "affine": jm.Rule("norm", "norm", scale=-0.5, offset=1),
        "optional": jm.Rule("head", "head", optional=True),
        "unused": jm.Rule("*.mask", None),
        "unloaded": jm.Rule(None, "*/count", optional=True),
    }


def containers():
    """A `Quantized` of each kind. `REAL_VALUES` is what each one of arrays stands for."""
    codes = np.int8([[1, 2, 3, 4], [-5, -6, -7, 7]])
    quants = {
        "per_tensor": QuantParams(0.5),
        "per_row": QuantParams(
            np.float16([0.5, 2]), np.int8([1, -2]), axis=0, rounding="half_away"
        ),
        "blocks": QuantParams([[1.0, 2], [4, 8]], axis=1, block_size=2, bits=4, narrow=True),
    }
    made = {}
    for name, quant in quants.items():
        made[name] = jm.Quantized(TensorMeta((2, 4), "int8", quant=quant), codes)
    described = QuantParams(TensorMeta(("n",), "bfloat16"), axis=0)
    made["planned"] = jm.Quantized(TensorMeta(("n", 4), "int4", quant=described))
    return made


REAL_VALUES = {
    "per_tensor": [[0.5, 1, 1.5, 2], [-2.5, -3, -3.5, 3.5]],
    "per_row": [[0, 0.5, 1, 1.5], [-6, -8, -10, 18]],
    "blocks": [[1, 2, 6, 8], [-20, -24, -56, 56]],
}


def newer_reports():
    """A `Diff` of values, and one of a port."""
    ids = {"ids": TensorMeta((2,), "int32", bounds=(0, 9))}
    model = {"w": TensorMeta((3, 2, 2), "float32"), "b": TensorMeta((2,), "float32")}
    stored = {f"h.{layer}.w": np.ones((2, 5), "float32") for layer in range(3)}
    return {
        "values": jm.diff(ids, {"ids": np.int32([3, 10])}, values=True),
        "port": jm.diff(model, stored | {"odd": np.ones(1)}, rules=[rules()["stack"]]),
    }


def built_in_errors(checkpoint):
    """Each kind of `MetaError` that is one of Python's errors too, by the name of that error."""

    def without_onnx():
        with mock.patch.dict(sys.modules, onnx=None), tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.onnx").write_bytes(b"\x08")
            jm.read(Path(folder, "model.onnx"))

    calls = {
        "KeyError": lambda: jm.describe([0])["1"],
        "ImportError": without_onnx,
        "FileExistsError": lambda: jm.save({"w": np.ones(1)}, checkpoint),
        "OSError": lambda: jm.save({"w": np.ones(1)}, checkpoint / "below_a_file"),
    }
    errors = {}
    for name, call in calls.items():
        try:
            call()
        except jm.MetaError as error:
            # The real message may hold a path of the machine that records.
            errors[name] = type(error)(f"a {name}")
    return errors


# Each dtype that safetensors has, by its code there.
CODES = {
    "BOOL": "bool",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "F4": "float4_e2m1fn",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
METADATA = {"step": "1200", "note": 'naïve "quotes"'}


def array_of(dtype):
    """Eight values, among them the extremes of `dtype`."""
    if dtype == "bool":
        values = [1, 0, 0, 1, 1, 1, 0, 1]
    elif dtype == "complex64":
        values = np.arange(8) * (1 - 0.5j)
    elif "int" in dtype:
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max, 1, 2, 3, 4, 5, 100]
    else:
        info = ml_dtypes.finfo(dtype)
        values = [float(info.min), float(info.max), 0.5, 1, 2, 4, 1, float(info.smallest_normal)]
    return np.array(values, dtype).reshape(2, 4)


def state():
    """What `state.safetensors` was saved from: every dtype, and every other kind of leaf."""
    return {
        "dtypes": {dtype: array_of(dtype) for dtype in CODES.values()},
        "shapes": [np.array(1.5, "float32"), np.zeros((0, 3), "int16")],
        "special": np.float32([np.nan, -0.0, np.inf]),
        "key": jax.random.wrap_key_data(np.uint32([1, 7]), impl="threefry2x32"),
        "keys": jax.random.wrap_key_data(np.arange(8, dtype="uint32").reshape(2, 4), impl="rbg"),
        "step": 2**40 + 1,
        "rate": 0.1,
        "quantized": containers()["per_row"],
    }


def ramp(start, *shape, dtype="float32"):
    """An array that counts up from `start`, so that an element out of place shows."""
    return np.arange(start, start + math.prod(shape)).reshape(shape).astype(dtype)


def port():
    """The model that `shards` was saved from, and the rules that it was saved with."""
    embed = ramp(1, 6, 4, dtype="bfloat16")
    embed[4:] = 0
    model = {
        "w": ramp(100, 3, 2, 5),
        "mlp": ramp(200, 4, 6, dtype="float16"),
        "q": ramp(300, 3, 2, 2),
        "k": ramp(400, 3, 1, 2),
        "embed": embed,
        "norm": ramp(500, 4),
        "layer": {"bias": ramp(600, 3, dtype="int32"), "count": ramp(700, 1)},
    }
    kinds = ("stack", "join", "split", "pad", "affine", "unloaded")
    return model, [rules()[kind] for kind in kinds]


def save_checkpoints(folder):
    jm.save(state(), folder / "state.safetensors", metadata=METADATA, overwrite=True)
    model, by = port()
    jm.save(
        model, folder / "shards", rules=by, max_file_bytes=120, metadata=METADATA, overwrite=True
    )


def record_additions_of_476cbce(folder):
    save_checkpoints(folder)
    texts = {name: jm.to_json(value) for name, value in version_2_metas().items()}
    (folder / "texts2.json").write_text(json.dumps(texts, indent=2) + "\n")
    pickled = {
        "metas": version_2_metas(),
        "rules": rules(),
        "containers": containers() | {"tree": jm.describe(containers())},
        "reports": newer_reports(),
        "errors": built_in_errors(folder / "state.safetensors"),
    }
    for name, values in pickled.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(values))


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
    if hasattr(jm, "Rule"):
        record_additions_of_476cbce(folder)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
