"""collate beside a NumPy padder and transformers' padding: python benchmarks/batches.py"""

import importlib.util

import jax
import numpy as np
from harness import print_machine, race, report
from jax.sharding import Mesh, NamedSharding

import jaxmeta as jm

ROWS, LENGTH, VOCABULARY = 64, 512, 50_000
BY_HAND = "NumPy by hand"


def pad_by_hand(examples):
    """The tokens and both masks. It checks nothing, so a large id in an array would wrap."""
    tokens = np.zeros((ROWS, LENGTH), np.int32)
    is_token = np.zeros((ROWS, LENGTH), bool)
    for row, example in enumerate(examples):
        ids = example["input_ids"]
        tokens[row, : len(ids)] = ids
        is_token[row, : len(ids)] = True
    return tokens, is_token, np.arange(ROWS) < len(examples)


def transformers_padder():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")

    def pad(examples):
        batch = tokenizer.pad(examples, "max_length", max_length=LENGTH, return_tensors="np")
        return batch["input_ids"].astype(np.int32), batch["attention_mask"].astype(bool)

    return pad


def compare(case, examples, padders, mesh, targets):
    metas = jm.TreeMeta({"input_ids": jm.TensorMeta(("batch", "seq"), "int32")})
    sizes = {"batch": ROWS, "seq": (128, LENGTH)}
    if mesh is None:
        ways = {"jaxmeta": lambda: jm.collate(metas, examples, sizes=sizes, xp=np)}
        for name, pad in padders.items():
            ways[name] = lambda pad=pad: pad(examples)
    else:
        metas = metas.shard(mesh, axes={"batch": "data"})
        by_row = NamedSharding(mesh, jax.P("data"))
        ways = {"jaxmeta": lambda: jax.block_until_ready(jm.collate(metas, examples, sizes=sizes))}
        for name, pad in padders.items():
            ways[name] = lambda pad=pad: jax.block_until_ready(
                jax.device_put(pad(examples), by_row)
            )
    batch, masks = ways["jaxmeta"]()
    for name in padders:
        tokens, is_token, *_ = ways[name]()
        np.testing.assert_array_equal(batch["input_ids"], tokens)
        np.testing.assert_array_equal(masks["seq"], is_token)
    report(case, race(ways), targets)


def main():
    jax.config.update("jax_num_cpu_devices", 8)
    print_machine()
    padders = {BY_HAND: pad_by_hand}
    if importlib.util.find_spec("transformers"):
        padders["transformers"] = transformers_padder()
    random = np.random.default_rng(0)
    rows = [random.integers(VOCABULARY, size=n) for n in random.integers(1, LENGTH + 1, ROWS)]
    kinds = {
        "lists": [ids.tolist() for ids in rows],
        "int32 arrays": [ids.astype(np.int32) for ids in rows],
        "int64 arrays": rows,
    }
    for place, mesh in [("8 devices", Mesh(jax.devices(), ("data",))), ("NumPy's arrays", None)]:
        for kind, values in kinds.items():
            examples = [{"input_ids": ids} for ids in values]
            case = f"{ROWS} {kind} of up to {LENGTH} tokens, to {place}"
            targets = {BY_HAND: 1.0} if mesh and kind == "lists" else None
            compare(case, examples, padders, mesh, targets)


if __name__ == "__main__":
    main()
