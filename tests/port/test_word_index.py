"""The index that spares each of thousands of rules a pass over every path."""

from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmeta as jm
from jaxmeta._port.matching import word_index
from jaxmeta._port.rules.templates import Template

TEXTS = st.text("ab12/_é", max_size=3)
# Each part of a name, and text that it matches.
VARIABLES = st.tuples(st.just("{x%d}"), st.text("ab12_", min_size=1, max_size=2))
WILDCARDS = st.sampled_from([("*", ""), ("*", "a/1"), ("?", "b"), ("[ab]", "a"), ("[!ab]", "2")])


@settings(max_examples=150)
@given(st.lists(st.tuples(TEXTS, VARIABLES | WILDCARDS), max_size=3), TEXTS)
def test_a_path_that_a_name_matches_is_among_its_candidates(parts, end):
    name = path = ""
    for number, (literal, (part, matched)) in enumerate(parts):
        if not literal and name.endswith("}"):
            literal = "a"
        name += literal + part.replace("%d", str(number))
        path += literal + matched
    is_glob = any(not part.startswith("{") for _, (part, _) in parts)
    template = Template(name + end, is_stored=False, is_glob=is_glob)
    assert template.regex(()).fullmatch(path + end)
    with mock.patch.object(word_index, "SCANS_BEFORE_INDEXING", 0):
        assert list(word_index.WordIndex([path + end]).candidates(template)) == [path + end]


def test_many_rules_each_take_their_own_tensors_and_the_first_still_wins():
    count = 2 * word_index.SCANS_BEFORE_INDEXING
    stored, expected, rules = {}, {}, []
    for n in range(count):
        for layer in range(2):
            for key in (f"h.{layer}.w{n}", f"h.0{layer}.s{n}", f"h.{layer}.mask{n}.x"):
                stored[key] = np.float32([len(stored)])
            expected[f"b/{layer}/w{n}"] = stored[f"h.{layer}.w{n}"]
        expected[f"s{n}"] = np.stack([stored[f"h.0{layer}.s{n}"] for layer in range(2)])
        rules += [jm.Rule(f"h.{{l}}.w{n}", f"b/{{l}}/w{n}"), jm.Rule(f"*.mask{n}.*", None)]
        rules.append(jm.Rule(f"h.{{l}}.s{n}", f"s{n}", "d -> l d"))
    rules.append(jm.Rule("{*p}", "b/{*p}", optional=True))
    loaded = jm.load(jm.describe(expected), stored, rules=rules, xp=np)
    np.testing.assert_equal(loaded, expected)
