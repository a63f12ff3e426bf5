"""A tree in a notebook, in IPython's completer and in treescope."""

import html.parser
import importlib.util
import pickle
import random
import re
from typing import NamedTuple
from xml.etree import ElementTree

import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh

import jaxmeta as jm


def meta(size):
    return jm.TensorMeta((size,), "int8")


TAGS = {"div", "style", "span", "details", "summary", "br"}
LAYER = {"b": meta(4), "mlp": {"up": {"w": meta(60)}}}
MODEL = jm.TreeMeta({"embed": meta(256), "layers": [LAYER] * 12})


class Row(NamedTuple):
    cells: dict
    bar: str | None
    is_open: bool
    children: list


def drawn(tree):
    """The root's row. The page is parsed as XML, so a tag that is not closed is an error."""
    page = ElementTree.fromstring(jm.TreeMeta(tree)._repr_html_())
    assert {node.tag for node in page.iter()} <= TAGS
    header, root = page.find("div[@class='jm-rows']")
    columns = [cell.text for cell in header]

    def row(node):
        line, *children = node if node.tag == "details" else [node]
        bar = line.find("span/span")
        cells = dict(zip(columns, [cell.text for cell in line], strict=True))
        width = None if bar is None else bar.get("style")
        return Row(cells, width, "open" in node.attrib, list(map(row, children)))

    return row(root)


def walk(row):
    yield row
    for child in row.children:
        yield from walk(child)


def labels(rows):
    return [row.cells["path"] for row in rows]


def test_a_tree_is_drawn_with_totals_shardings_and_bars():
    root = drawn(MODEL.shard(AbstractMesh((4,), ("x",)), fsdp="x"))
    assert labels(walk(root)) == ["total", "embed", "layers/{0..11}", "b", "mlp/up/w"]
    embed, layers = root.children
    assert (root.cells["bytes"], root.cells["shape"]) == ("1.0 KiB", "25 tensors")
    assert [row.bar for row in (embed, layers)] == ["width:25.00%", "width:75.00%"]
    assert layers.children[1].cells == {
        "path": "mlp/up/w",
        "bytes": "720 B",
        None: None,
        "share": "70%",
        "per device": "180 B",
        "dtype": "int8",
        "shape": "12 × [60]",
        "sharding": "P('x')",
        "elements": "720",
    }


def test_a_layer_that_differs_has_its_own_row_in_natural_order():
    tree = {f"h_{n}": {"b": meta(1), "w": meta(3 if n in (2, 10) else 2)} for n in range(12)}
    assert labels(drawn(tree).children) == ["h_{0..1,3..9,11}", "h_2", "h_10"]


def test_every_row_is_the_sum_of_those_below_it():
    chance = random.Random(0)

    def subtree(depth):
        if not depth or chance.random() < 0.2:
            return meta(chance.choice([0, 1, 5]))
        if chance.random() < 0.5:
            return [subtree(depth - 1)] * chance.choice([1, 3, 4]) + [subtree(depth - 1)]
        return {key: subtree(depth - 1) for key in chance.sample(["a", "a/b", "b", "", "c/0"], 3)}

    for _ in range(40):
        tree = jm.TreeMeta(subtree(4))
        root = drawn(tree)
        assert root.cells["elements"] == f"{tree.size:,}"
        for row in walk(root):
            sizes = [int(x.cells["elements"].replace(",", "")) for x in (row, *row.children)]
            assert not row.children or sizes[0] == sum(sizes[1:])


def test_odd_trees_are_drawn():
    assert drawn({}).cells["bytes"] == "0 B"
    assert labels(drawn(meta(2)).children) == ["(root)"]
    unknown = drawn({"a": jm.TensorMeta(("n",), "int8"), "b": meta(2)})
    assert [(row.cells["bytes"], row.bar) for row in walk(unknown)] == [
        ("2 B + ?", "width:100.00%"),
        ("?", None),
        ("2 B", "width:100.00%"),
    ]


def test_names_stay_text():
    name = '"><script>&amp;\x1b' + "long" * 20
    mesh = AbstractMesh((2,), (name,))
    root = drawn(jm.TreeMeta({name: {name: meta(1), "w": meta(2)}}).shard(mesh, fsdp=name))
    assert labels(walk(root))[1:3] == [name.replace("\x1b", "\\x1b")] * 2


def test_a_wide_tree_shows_its_largest_rows_and_the_total_of_the_others():
    root = drawn([meta(size) for size in range(1, 151)])
    assert labels(root.children) == [*map(str, range(51, 150)), "... and 51 more"]
    assert root.children[-1].cells["elements"] == f"{sum(range(52)):,}"


@pytest.mark.parametrize(
    "paths",
    [
        ["/".join(f"{n:04}") for n in range(3000)],
        ["a/" * n + "w" for n in range(1200)],
        [letter * 100_000 for letter in "abcdef"],
    ],
    ids=["bushy", "deep", "long names"],
)
def test_a_page_is_bounded_and_opens_on_one_screen(paths):
    tree = jm.TreeMeta({path: meta(size) for size, path in enumerate(paths)})
    assert len(tree._repr_html_()) < 500_000
    root = drawn(tree)
    assert root.cells["elements"] == f"{tree.size:,}"
    assert len(list(walk(root))) <= 1100
    assert 0 < sum(len(row.children) for row in walk(root) if row.is_open) <= 30


def test_showing_a_tree_does_not_change_its_pickle():
    tree = jm.TreeMeta(LAYER)
    before = pickle.dumps(tree)
    drawn(tree)
    assert pickle.dumps(tree) == before


def test_ipython_completes_paths_and_shows_the_tree(run_python, tmp_path):
    if importlib.util.find_spec("IPython") is None:
        pytest.skip("IPython is not installed")
    code = """
import jaxmeta as jm
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell

tree = jm.TreeMeta({"embed": 0, "layers": [{"w": 0}] * 11})
shell = InteractiveShell.instance(user_ns={"tree": tree})
shell.Completer.use_jedi = False
line = 'tree["layers/1'
with provisionalcompleter():
    found = shell.Completer.completions(line, len(line))
    print(*sorted(line[: one.start] + one.text for one in found))
print(*sorted(shell.display_formatter.format(tree)[0]))
"""
    completed, formats = run_python("-c", code, IPYTHONDIR=str(tmp_path)).splitlines()
    paths = ["layers/1", "layers/1/w", "layers/10", "layers/10/w"]
    assert re.findall(r'tree\["([\w/]+)', completed) == paths
    assert formats == "text/html text/plain"


@pytest.fixture
def treescope():
    return pytest.importorskip("treescope")


def test_treescope_shows_a_trees_rows(treescope):
    with treescope.using_expansion_strategy(max_height=100, target_width=30):
        text = treescope.render_to_text(MODEL.shard(AbstractMesh((4,), ("x",)), fsdp="x"))
    assert text.splitlines()[:4] == [
        "TreeMeta({  # 25 tensors, 1.0 KiB, 256 B per device, P('x')",
        "  embed: int8 [256],  # 256 B, 64 B per device, P('x')",
        "  layers/{0..11}: {  # 24 tensors, 768 B, 192 B per device, P('x')",
        "    b: 12 × int8 [4],  # 48 B, 12 B per device, P('x')",
    ]


def test_treescope_offers_paths_that_lead_somewhere_and_keeps_names_as_text(treescope):
    page = treescope.render_to_html(MODEL, compressed=False)
    offered = set(re.findall(r"data-copy=.\['([\w/]+)'\]", html.unescape(page)))
    assert offered == {"embed", "layers/0", "layers/0/b", "layers/0/mlp/up/w"}
    odd = jm.TreeMeta({'"><blink>': meta(1)})
    parser, tags = html.parser.HTMLParser(), []
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(treescope.render_to_html(odd, compressed=False))
    assert "span" in tags
    assert "blink" not in tags


def test_treescope_shows_other_values_without_their_private_fields(treescope):
    for value in (meta(2), jm.diff(MODEL, {}), jm.diff({}, {}), jm.summary(LAYER)):
        assert treescope.render_to_text(value).startswith(repr(value))
    quantized = jm.Quantized(meta(2).replace(quant=jm.QuantParams(0.5)), jnp.int8([1, 2]))
    for value, shown in ((jm.trace(jnp.tanh, meta(2)), "int8 [2]"), (quantized, "scale=")):
        text = treescope.render_to_text(value)
        assert shown in text
        assert not re.search(r"\b_\w+=|object at|HTML", text)
