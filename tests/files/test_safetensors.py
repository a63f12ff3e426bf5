"""jaxmeta's parser of headers, against the safetensors package's."""

import json

import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmeta as jm
from jaxmeta._meta.dtypes import BY_SAFETENSORS

HEADER = {
    "__metadata__": {"format": "pt"},
    "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
    "é.b": {"dtype": "F4", "shape": [4], "data_offsets": [24, 26]},
    "empty": {"dtype": "I8", "shape": [0, 2], "data_offsets": [26, 26]},
    "scalar": {"dtype": "BF16", "shape": [], "data_offsets": [26, 28]},
}
NUMBERS = st.sampled_from([-1, 0, 1, 2, 3, 4, 6, 24, 26, 28, 2.0, True, None, "2", 2**64])
FIELDS = {
    "dtype": st.sampled_from([*sorted(BY_SAFETENSORS), 4, None]),
    "shape": st.lists(NUMBERS, max_size=3) | NUMBERS,
    "data_offsets": st.lists(NUMBERS, max_size=3) | NUMBERS,
}


@st.composite
def files(draw):
    """A sound file, or one with a single change that may or may not spoil it."""
    header, size = json.loads(json.dumps(HEADER)), 28
    key, field = draw(st.sampled_from(sorted(HEADER))), draw(st.sampled_from(sorted(FIELDS)))
    change = draw(st.sampled_from(["field"] * 4 + ["no field", "entry", "no entry", "size", ""]))
    if change == "field":
        header[key][field] = draw(FIELDS[field])
    elif change == "no field":
        header[key].pop(field, None)
    elif change == "entry":
        header[key] = draw(NUMBERS)
    elif change == "no entry":
        del header[key]
    elif change == "size":
        size += draw(st.sampled_from([-1, 1]))
    entries = dict(draw(st.permutations(list(header.items()))))
    text = json.dumps(entries, ensure_ascii=draw(st.booleans())).encode()
    text += draw(st.sampled_from([b"", b"   ", b"\n", b"x"]))
    return len(text).to_bytes(8, "little") + text + bytes(size)


@settings(max_examples=16 * settings().max_examples)
@given(content=files())
def test_a_header_is_taken_exactly_when_safetensors_takes_it(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "header.safetensors"
    path.write_bytes(content)
    try:
        listed = safetensors.deserialize(content)
    except safetensors.SafetensorError:
        with pytest.raises(jm.ReadError, match="header is wrong"):
            jm.read(path)
        return
    expected = {key: (tuple(x["shape"]), BY_SAFETENSORS[x["dtype"]]) for key, x in listed}
    assert {meta.name: (meta.shape, meta.dtype) for meta in jm.read(path).values()} == expected
