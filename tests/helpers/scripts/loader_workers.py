"""Collates in two worker processes: python loader_workers.py torch|grain"""

import functools
import sys

import numpy as np

import jaxmeta as jm

METAS = jm.TreeMeta({"tokens": jm.TensorMeta(("batch", "seq"), "int32")})
EXAMPLES = [{"tokens": [1] * length} for length in range(10)]
collate = functools.partial(jm.collate, METAS, sizes={"batch": 4, "seq": (4, 8, 16)}, xp=np)


def from_torch():
    from torch.utils.data import DataLoader

    return DataLoader(EXAMPLES, batch_size=4, num_workers=2, collate_fn=collate)


def from_grain():
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batches = grain.MapDataset.source(EXAMPLES).batch(4, batch_fn=collate)
    return batches.to_iter_dataset().mp_prefetch(grain.MultiprocessingOptions(num_workers=2))


def main():
    shapes, examples, tokens = [], 0, 0
    for batch, masks in {"torch": from_torch, "grain": from_grain}[sys.argv[1]]():
        np.testing.assert_array_equal(batch["tokens"], masks["seq"])
        shapes.append(batch["tokens"].shape)
        examples += masks["batch"].sum()
        tokens += batch["tokens"].sum()
    print(shapes, examples, tokens)


if __name__ == "__main__":
    main()
