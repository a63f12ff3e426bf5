"""Writes reference.md from the docstrings: python docs/write_reference.py"""

import inspect
import re
import textwrap
from pathlib import Path

import jaxmeta as jm
from jaxmeta import strategies

INTRODUCTION = """# Reference

Every public name, as `help` shows it. `python docs/write_reference.py` writes this page from the
docstrings. An argument of the wrong Python type is a `TypeError`, and `jaxmeta.__version__` is the
version. The examples take `jax`, `jnp`, `np` and `jm` as imported.
"""
TOPICS = {
    "Metas": "TensorMeta TreeMeta describe eval_meta abstract shardings as_dtype convert_dtype",
    "Making arrays": "zeros ones full sample refill from_data collate to_bytes",
    "Checking": "check checked diff Diff Mismatch summary",
    "Files": "read Rule draft_rules load save to_json from_json",
    "Proving a port": "record compare",
    "Quantization": "QuantParams Quantized calibrate quantize dequantize fake_quant relayout",
    "Graphs": "trace read_graph GraphMeta OperationMeta",
    "Errors": "MetaError MismatchError ReadError",
    "Hypothesis strategies": " ".join(f"strategies.{name}" for name in strategies.__all__),
}
WITH_MEMBERS = (jm.TensorMeta, jm.TreeMeta, jm.Quantized, jm.GraphMeta, jm.OperationMeta)


def members_of(name):
    """The name and its object, and then those of its public methods and properties."""
    value = getattr(strategies if "." in name else jm, name.rpartition(".")[2])
    found = {name: value}
    for member in vars(value) if value in WITH_MEMBERS else ():
        if not member.startswith(("_", "tree_")) and member not in value.__dataclass_fields__:
            found[f"{name}.{member}"] = getattr(value, member)
    return found


def signature_of(value):
    if isinstance(value, property) or value in (jm.MetaError, jm.ReadError):
        return ""
    signature = inspect.signature(value)
    bare = [
        x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"
    ]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r"<class '([\w.]+)'>", r"\1", text).replace("'", '"')


def as_markdown(paragraph):
    label, _, body = paragraph.partition(":\n")
    if paragraph.startswith(">>> "):
        return f"```text\n{paragraph}\n```"
    if label == "Returns":
        return textwrap.fill(f"Returns: {' '.join(body.split())}", 100)
    if label not in ("Args", "Raises"):
        return paragraph
    items = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", body, re.MULTILINE)
    front = "- Raises " if label == "Raises" else "- "
    lines = (f"{front}`{name}`: {' '.join(text.split())}" for name, text in items)
    return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


def page():
    index = [
        f"| {topic} | {', '.join(map(link, names.split()))} |" for topic, names in TOPICS.items()
    ]
    parts = [INTRODUCTION.strip(), "\n".join(["| topic | names |", "|---|---|", *index])]
    for topic, names in TOPICS.items():
        parts.append(f"## {topic}")
        for name in names.split():
            for title, value in members_of(name).items():
                parts.append(f"{'###' if title == name else '####'} {title}")
                if signature := signature_of(value):
                    parts.append(f"`{title}{signature}`")
                parts += map(as_markdown, inspect.cleandoc(value.__doc__).split("\n\n"))
    return "\n\n".join(parts) + "\n"


def link(name):
    # An anchor has no case, so the second of `diff` and `Diff` gets a number.
    return f"[{name}](#{name.replace('.', '').lower()}{'-1' * (name == 'Diff')})"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), encoding="utf-8")
