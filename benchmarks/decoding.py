"""Decoding and merging beside NumPy by hand and each format's maker: python benchmarks/decoding.py

Each figure is from fresh processes, with the files in the page cache. The result is 268 MB of
bfloat16. A maker is measured only where it is installed. Name cases to run only those.
"""

import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from harness import cost_of, in_fresh_processes, print_machine, report

import jaxmeta as jm

LAYERS, SIZE, GROUP, RANK, ALPHA = 8, 4096, 128, 16, 32
BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def stored_in(file):
    """The file's tensors as views of its mapped bytes, which is the least that a peer can read."""
    content = np.memmap(file, np.uint8, "c")
    start = 8 + int(content[:8].view("<u8")[0])
    header = json.loads(content[8:start].tobytes())
    dtypes = {"F8_E4M3": FP8, "BF16": BF16, "F16": "f2", "F32": "f4", "I32": "i4", "U8": "u1"}
    del header["__metadata__"]
    return {
        key: np.asarray(content[start:][slice(*entry["data_offsets"])])
        .view(dtypes[entry["dtype"]])
        .reshape(entry["shape"])
        for key, entry in header.items()
    }


def to_torch(array):
    import torch

    dtype = getattr(torch, array.dtype.name)
    return torch.from_numpy(array.view(np.uint8)).view(dtype)


def from_torch(tensor):
    import torch

    return tensor.to(torch.bfloat16).contiguous().view(torch.uint16).numpy().view(BF16)


class BlockFp8:
    name, shape, maker, target = "weight", (SIZE, SIZE), "transformers", 2

    def config(self):
        return {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}

    def parts(self, random):
        codes = random.integers(256, size=self.shape, dtype="u1")
        codes[codes % 128 == 127] = 0
        scales = random.random((SIZE // GROUP,) * 2, "f4") / 448
        return {"weight": codes.view(FP8), "weight_scale_inv": scales}

    def by_hand(self, part):
        table = np.arange(256, dtype="u1").view(FP8).astype("f4")
        values = table[part("weight").view("u1")].reshape(-1, GROUP, SIZE // GROUP, GROUP)
        values *= part("weight_scale_inv")[:, None, :, None]
        return values.reshape(self.shape).astype(BF16)

    def makers_decoder(self):
        import torch
        from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight

        def decode(part):
            weight, scales = to_torch(part("weight")), to_torch(part("weight_scale_inv"))
            return from_torch(_dequantize_fp8_weight(weight, scales, [GROUP] * 2, torch.bfloat16))

        return decode


class Mxfp4:
    name, shape, maker, target = "down_proj", (4, SIZE // 4, SIZE), "transformers", 2

    def config(self):
        return {"quant_method": "mxfp4"}

    def parts(self, random):
        blocks = (*self.shape[:2], SIZE // 32)
        return {
            "down_proj_blocks": random.integers(256, size=(*blocks, 16), dtype="u1"),
            "down_proj_scales": random.integers(115, 125, blocks, "u1"),
        }

    def by_hand(self, part):
        table = np.arange(16, dtype="u1").view(ml_dtypes.float4_e2m1fn).astype("f4")
        blocks = part("down_proj_blocks")
        values = np.empty((*blocks.shape[:-1], 32), "f4")
        values[..., 0::2], values[..., 1::2] = table[blocks & 15], table[blocks >> 4]
        values *= np.exp2(part("down_proj_scales").astype("f4") - 127)[..., None]
        return values.reshape(self.shape).astype(BF16)

    def makers_decoder(self):
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        def decode(part):
            blocks, scales = to_torch(part("down_proj_blocks")), to_torch(part("down_proj_scales"))
            return from_torch(convert_moe_packed_tensors(blocks, scales)).swapaxes(1, 2)

        return decode


class Gptq:
    name, shape, maker, target = "weight", (SIZE, SIZE), "gptqmodel", 2

    def config(self):
        return {
            "quant_method": "gptq",
            "checkpoint_format": "gptq_v2",
            "bits": 4,
            "group_size": GROUP,
            "desc_act": True,
        }

    def parts(self, random):
        groups = SIZE // GROUP
        return {
            "qweight": random.integers(-(2**31), 2**31, (SIZE // 8, SIZE), "i4"),
            "qzeros": random.integers(-(2**31), 2**31, (groups, SIZE // 8), "i4"),
            "scales": (random.random((groups, SIZE)) / 16).astype("f2"),
            "g_idx": random.permutation(np.arange(SIZE, dtype="i4") // GROUP),
        }

    def by_hand(self, part):
        shifts, groups = np.arange(0, 32, 4, dtype="i4"), part("g_idx")
        codes = part("qweight")[:, None] >> shifts[:, None]
        codes &= 15
        zeros = (part("qzeros")[..., None] >> shifts & 15).reshape(-1, SIZE).astype("f4")
        values = codes.reshape(SIZE, SIZE).astype("f4")
        values -= zeros[groups]
        values *= part("scales").astype("f4")[groups]
        return values.astype(BF16).T

    def makers_decoder(self):
        from gptqmodel.nn_modules.qlinear.torch import TorchLinear

        sizes = {"in_features": SIZE, "out_features": SIZE}
        layer = TorchLinear(bits=4, group_size=GROUP, sym=False, desc_act=True, **sizes)
        layer.post_init()

        def decode(part):
            for name in ("qweight", "qzeros", "scales", "g_idx"):
                setattr(layer, name, to_torch(part(name)))
            return from_torch(layer.dequantize_weight()).T

        return decode


class Lora:
    name, shape, maker, target = "weight", (SIZE, SIZE), "peft", 1

    def config(self):
        return None

    def parts(self, random):
        return {
            "weight": random.random(self.shape, "f4").astype(BF16),
            "lora_A.weight": random.random((RANK, SIZE), "f4"),
            "lora_B.weight": random.random((SIZE, RANK), "f4"),
        }

    def by_hand(self, part):
        values = (part("lora_B.weight") * (ALPHA / RANK)) @ part("lora_A.weight")
        values += part("weight")
        return values.astype(BF16)

    def makers_decoder(self):
        import peft
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(SIZE, SIZE, bias=False, dtype=torch.bfloat16))
        config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=["0"])
        layer = peft.get_peft_model(model, config).base_model.model[0]

        def decode(part):
            layer.base_layer.weight.data = to_torch(part("weight"))
            layer.lora_A["default"].weight.data = to_torch(part("lora_A.weight"))
            layer.lora_B["default"].weight.data = to_torch(part("lora_B.weight"))
            layer.merged_adapters.clear()
            layer.merge()
            return from_torch(layer.base_layer.weight.data)

        return decode


CASES = {"fp8": BlockFp8(), "mxfp4": Mxfp4(), "gptq": Gptq(), "lora": Lora()}
PEFT_PREFIX = "base_model.model."


def write(case, folder):
    random, base, adapter = np.random.default_rng(0), {}, {}
    for layer in range(LAYERS):
        for name, part in case.parts(random).items():
            if name.startswith("lora_"):
                adapter[f"{PEFT_PREFIX}h.{layer}.{name}"] = part
            else:
                base[f"h.{layer}.{name}"] = part
    jm.save(base, folder)
    (folder / "config.json").write_text(json.dumps({"quantization_config": case.config()}))
    if adapter:
        jm.save(adapter, folder / "lora/adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA}
        (folder / "lora/adapter_config.json").write_text(json.dumps(config))


def loader_for(way, case, folder, devices):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("fsdp",))
    weight = jm.TensorMeta(case.shape, "bfloat16").shard(mesh, fsdp="fsdp")
    model = {f"h.{layer}.{case.name}": weight for layer in range(LAYERS)}
    adapter = folder / "lora" if (folder / "lora").exists() else None
    if way == "jaxmeta":
        return lambda: jm.load(model, folder, decode=True, adapter=adapter)
    decode = case.by_hand if way == "NumPy by hand" else case.makers_decoder()

    def load():
        stored = {}
        for file in folder.rglob("*.safetensors"):
            stored |= {key.removeprefix(PEFT_PREFIX): x for key, x in stored_in(file).items()}
        arrays = {}
        for key in model:
            prefix = key.removesuffix(case.name)
            values = decode(lambda name: stored[prefix + name])  # noqa: B023
            arrays[key] = jax.device_put(values, weight.sharding)
        return arrays

    return load


def one_call(description, way):
    name, folder, devices = json.loads(description)
    jax.config.update("jax_num_cpu_devices", devices)
    case, nbytes, kept = CASES[name], LAYERS * SIZE * SIZE * 2, []
    load = loader_for(way, case, Path(folder), devices)
    cost = cost_of(lambda: kept.append(jax.block_until_ready(load())), room=3 * nbytes)
    first = np.asarray(next(iter(kept[0].values()))).astype("f4")
    figures = {"memory": cost["bytes"] / nbytes, "check": float(first[..., 7, :].sum())}
    print(json.dumps({"seconds": cost["seconds"], **figures}))


def main(names):
    print_machine()
    for name in names or CASES:
        case = CASES[name]
        ways = ["jaxmeta", "NumPy by hand"]
        if importlib.util.find_spec(case.maker):
            ways.append(case.maker)
        with tempfile.TemporaryDirectory() as folder:
            write(case, Path(folder))
            for devices in sorted({1, 8 if jax.default_backend() == "cpu" else 1}):
                runs = in_fresh_processes(__file__, json.dumps([name, folder, devices]), ways, 3)
                checks = [run["check"] for run in runs.values()]
                np.testing.assert_allclose(checks, checks[0], rtol=0.02, atol=0.2)
                times = {way: run["seconds"] for way, run in runs.items()}
                report(f"{name}, {devices} device(s)", times, {"NumPy by hand": case.target})
                memory = (f"{way} {run['memory']:.2f}×" for way, run in runs.items())
                print("  memory:", ", ".join(memory), flush=True)


if __name__ == "__main__":
    is_child = len(sys.argv) == 3 and sys.argv[1] not in CASES
    one_call(*sys.argv[1:]) if is_child else main(sys.argv[1:])
