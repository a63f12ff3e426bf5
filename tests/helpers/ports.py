"""Random ports, each with its rule and with the same port done by hand in einops and NumPy."""

import math
from typing import NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxmeta as jm

einops = pytest.importorskip("einops")

NEW_ROWS = -7


class Port(NamedTuple):
    rule: jm.Rule
    stored: dict
    model: dict


@st.composite
def groupings(draw, axes):
    """The axes in some order, in some groups."""
    groups = []
    for axis in draw(st.permutations(axes)):
        if groups and draw(st.integers(0, 2)) == 0:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def text_of(groups, **spellings):
    words = [[spellings.get(axis, axis) for axis in group] for group in groups]
    return " ".join(group[0] if len(group) == 1 else f"({' '.join(group)})" for group in words)


def grouped(array, axes, groups):
    return einops.rearrange(array, f"{' '.join(axes)} -> {text_of(groups)}")


@st.composite
def ports(draw, dtype=np.int32, grow=False):
    """Axis `p` may be cut into parts, `a` may be padded, `r` repeats, `s` and `u` are variables.

    The parts are listed on one side, or else change their order. `{a}` may be a carried variable.
    With `grow`, the rows that `a` gains are `NEW_ROWS`.
    """
    extras = [axis for axis in "bcrsu" if draw(st.booleans())]
    axes = ["a", "p", *extras]
    sizes = {axis: draw(st.sampled_from([1, 2, 3, 4])) for axis in axes}
    parts = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    padding = draw(st.sampled_from([1, 4] if grow else [0, 0, 1, 4]))
    listed_side = draw(st.sampled_from(["stored", "model", None])) if len(parts) > 1 else None
    slots = list(range(len(parts)))
    order = slots if listed_side else draw(st.permutations(slots))
    prefix = draw(st.sampled_from(["", "{a}"]))
    sizes["p"] = sum(parts)

    held = [axis for axis in axes if axis != "r"]
    shape = [sizes[axis] for axis in held]
    values = np.arange(1, math.prod(shape) + 1).reshape(shape).astype(dtype)
    repeats = {"r": sizes["r"]} if "r" in axes else {}
    spread = einops.repeat(values, f"{' '.join(held)} -> {' '.join(axes)}", **repeats)
    spread = np.concatenate([spread, np.full((padding, *spread.shape[1:]), NEW_ROWS * grow, dtype)])
    pieces = np.split(spread, np.cumsum(parts)[:-1], 1)
    spread = np.concatenate([pieces[slot] for slot in order], 1)

    def side(name, array, names, variable, separator, order, **spellings):
        """The side's templates, its half of the pattern, and its arrays."""
        inner = [axis for axis in names if axis != variable]
        is_listed = listed_side == name
        cuts = np.split(array, np.cumsum(parts)[:-1], names.index("p")) if is_listed else [array]
        templates, texts, arrays = [], [], {}
        for slot, cut in enumerate(cuts):
            groups = draw(groupings(inner))
            whole = f"({' + '.join(f'p{i}' for i in order)})"
            texts.append(text_of(groups, p=f"p{slot}" if is_listed else whole, **spellings))
            templates.append(
                f"{prefix}w{slot}" + f"{separator}{{{variable}}}" * (variable in names)
            )
            layers = np.moveaxis(cut, names.index(variable), 0) if variable in names else [cut]
            for index, layer in enumerate(layers):
                key = templates[-1].replace(f"{{{variable}}}", str(index)).replace("{a}", "x")
                arrays[key] = np.ascontiguousarray(grouped(layer, inner, groups))
        return templates, ", ".join(texts), arrays

    stored = side("stored", values, held, "s", ".", slots)
    model = side("model", spread, axes, "u", "/", order, a="(a + _)" if padding else "a")
    given = {axis: sizes[axis] for axis in axes if axis != "p"}
    given |= {f"p{slot}": size for slot, size in enumerate(parts)}
    rule = jm.Rule(stored[0], model[0], f"{stored[1]} -> {model[1]}", sizes=given, grow=grow)
    return Port(rule, stored[2], model[2])


@st.composite
def sharded_metas(draw, arrays, mesh):
    def meta_of(array):
        spec = [()] * array.ndim
        for name in mesh.axis_names:
            ways = [mesh.shape[name] * math.prod(mesh.shape[n] for n in axes) for axes in spec]
            fitting = [axis for axis, size in enumerate(array.shape) if size % ways[axis] == 0]
            if (axis := draw(st.sampled_from([*fitting, None]))) is not None:
                spec[axis] += (name,)
        sharding = jax.NamedSharding(mesh, jax.P(*(axes or None for axes in spec)))
        return jm.TensorMeta(array.shape, array.dtype, sharding=sharding)

    return {path: meta_of(array) for path, array in arrays.items()}


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        assert (found[key].shape, found[key].dtype) == (array.shape, array.dtype), key
        assert np.asarray(found[key]).tobytes() == np.asarray(array).tobytes(), key
