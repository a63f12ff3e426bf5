"""The PyTorch originals of the three tiny ports."""

import collections

import torch
from torch import nn
from torch.nn import functional

from . import convnet, decoder, encoder


def in_sequence(**modules):
    return nn.Sequential(collections.OrderedDict(modules))


def rotate(x):
    length, width = x.shape[-2:]
    angles = torch.outer(torch.arange(length), 1e4 ** -(torch.arange(0, width, 2) / width))
    turned = torch.complex(*x.chunk(2, dim=-1)) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], dim=-1)


class Attention(nn.Module):
    def __init__(self, width, heads, groups, *, decodes):
        super().__init__()
        self.head_width, self.decodes = width // heads, decodes
        self.q = nn.Linear(width, width, bias=not decodes)
        self.k = nn.Linear(width, groups * self.head_width, bias=not decodes)
        self.v = nn.Linear(width, groups * self.head_width, bias=not decodes)
        self.o = nn.Linear(width, width, bias=not decodes)

    def forward(self, x):
        qkv = self.q(x), self.k(x), self.v(x)
        q, k, v = (y.unflatten(2, (-1, self.head_width)).transpose(1, 2) for y in qkv)
        if self.decodes:
            q, k = rotate(q), rotate(k)
        mixed = functional.scaled_dot_product_attention(
            q, k, v, is_causal=self.decodes, enable_gqa=True
        )
        return self.o(mixed.transpose(1, 2).flatten(2))


class GatedMlp(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self, make_norm, attn, mlp):
        super().__init__()
        self.attn_norm, self.attn = make_norm(), attn
        self.mlp_norm, self.mlp = make_norm(), mlp

    def forward(self, x):
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


def make_decoder():
    width = decoder.WIDTH

    def make_norm():
        return nn.RMSNorm(width, eps=1e-5)

    layers = nn.Sequential()
    for _ in range(decoder.DEPTH):
        attn = Attention(width, decoder.HEADS, decoder.GROUPS, decodes=True)
        layers.append(Layer(make_norm, attn, GatedMlp(width, decoder.HIDDEN)))
    embed = nn.Embedding(decoder.VOCABULARY, width)
    head = nn.Linear(width, decoder.VOCABULARY, bias=False)
    head.weight = embed.weight
    return in_sequence(embed=embed, layers=layers, norm=make_norm(), head=head)


class PatchEmbedding(nn.Module):
    """It holds parameters of its own, and also a layer that does."""

    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.empty(1, encoder.WIDTH))
        self.positions = nn.Parameter(torch.empty(encoder.TOKENS, encoder.WIDTH))
        self.patch = nn.Conv2d(3, encoder.WIDTH, encoder.PATCH, stride=encoder.PATCH)

    def forward(self, images):
        patches = self.patch(images).flatten(2).transpose(1, 2)
        return torch.cat([self.token.expand(len(images), 1, -1), patches], dim=1) + self.positions


class FirstToken(nn.Module):
    def forward(self, x):
        return x[:, 0]


def make_encoder():
    width, hidden = encoder.WIDTH, encoder.HIDDEN
    layers = nn.Sequential()
    for _ in range(encoder.DEPTH):
        attn = Attention(width, encoder.HEADS, encoder.HEADS, decodes=False)
        mlp = in_sequence(
            up=nn.Linear(width, hidden), gelu=nn.GELU(), down=nn.Linear(hidden, width)
        )
        layers.append(Layer(lambda: nn.LayerNorm(width), attn, mlp))
    return in_sequence(
        embed=PatchEmbedding(),
        layers=layers,
        norm=nn.LayerNorm(width),
        pool=FirstToken(),
        head=nn.Linear(width, encoder.CLASSES),
    )


def make_unit(name, stride):
    outputs, inputs, size, _ = convnet.KERNELS[name]
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return in_sequence(conv=conv, norm=nn.BatchNorm2d(outputs))


class Block(nn.Module):
    """It overwrites the outputs of both its norms, as torchvision's does."""

    def __init__(self, name, stride):
        super().__init__()
        self.first = make_unit(f"{name}.first", stride)
        self.second = make_unit(f"{name}.second", 1)
        self.shortcut = nn.Identity() if stride == 1 else make_unit(f"{name}.shortcut", stride)

    def forward(self, x):
        y = self.second(self.first(x).relu_())
        y += self.shortcut(x)
        return y.relu_()


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = make_unit("stem", 2)
        self.twice, self.down = Block("twice", 1), Block("down", 2)
        self.head = nn.Linear(convnet.WIDE * 2 * 2, convnet.CLASSES)

    def forward(self, images):
        x = functional.max_pool2d(self.stem(images).relu_(), 3, stride=2, padding=1)
        return self.head(self.down(self.twice(self.twice(x))).flatten(1))


def original_of(model):
    """The PyTorch module that `decoder`, `encoder` or `convnet` is a port of, with its weights."""
    module = {decoder: make_decoder, encoder: make_encoder, convnet: ConvNet}[model]()
    state = module.state_dict()
    for name, weight in model.WEIGHTS.items():
        state[name].copy_(torch.from_numpy(weight))
    return module.eval()
