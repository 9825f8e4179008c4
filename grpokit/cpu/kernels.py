"""Compile the kernels in c/ for this CPU, once, and call them on tensors."""

import ctypes
import hashlib
import math
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpokit.console import note
from grpokit.errors import first_line
from grpokit.files import cache_folder, flush

SOURCES = sorted(Path(__file__).with_name("c").glob("*.[ch]"))
SMALL_BYTES = 1 << 17  # a smaller tensor leaves no gap that matters
FLAGS = ("-O3", "-march=native", "-fopenmp", "-fPIC", "-shared", "-fno-math-errno")


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Matrix(ctypes.Structure):
    """A tensor with two dimensions. See linear.c."""

    _fields_ = [("data", c_void_p), *_fields(c_int64, "rows columns row_step column_step is_bfloat16")]


class Layer(ctypes.Structure):
    """A linear layer with its adapter, as `Kernels.pack` lays it out. See linear.c."""

    _fields_ = [*_fields(c_void_p, "weight up down"), *_fields(c_int64, "inputs outputs rank paired rounds")]


class _Tree(ctypes.Structure):
    """A packed row. See attention.c."""

    _fields_ = [
        *_fields(c_void_p, "positions query_of queries keys values"),
        *_fields(c_int64, "tokens longest heads kv_heads dim window shares"),
        ("scale", c_float),
    ]


class Tree(NamedTuple):
    """The shape of a packed row's prefix tree, whose tokens are in depth-first order."""

    positions: Tensor
    query_of: Tensor  # each token's index among the queries, or -1 if it is not run
    queries: int  # the number of tokens that are run
    longest: int  # the most tokens on one path


# The arguments of each function, before its number of threads: p is a pointer, i an integer and f a float.
_SIGNATURES = {
    "pack": "pppp",
    "linear": "pfpippi",
    "transposed_product": "pppiii",
    "attend": "pipipippppppppiiiiiiif",
    "attend_in_tree": "pppp",
    "gate": "ppppi",
    "gate_backward": "pppppi",
    "rotate": "ppppiiiif",
    "norm": "ppppiif",
    "norm_backward": "pppppii",
}


def _address(x: Tensor) -> int:
    if x.dtype not in (torch.float32, torch.int64):
        raise TypeError(f"A kernel was given a tensor of type {x.dtype}.")
    return x.data_ptr()


def _matrix(x: Tensor) -> object:
    return byref(_Matrix(x.data_ptr(), *x.shape, *x.stride(), x.dtype == torch.bfloat16))


def _empty(*shape: int) -> Tensor:
    """Return a float32 tensor that starts on a cache line.

    torch asks glibc for aligned memory, which does not fit the gap that a tensor of the same size has left. That would
    add a quarter to an update's peak memory. NumPy asks for plain memory.
    """
    size = 4 * math.prod(shape)
    if size < SMALL_BYTES:
        return torch.empty(shape, dtype=torch.float32)  # which is quicker
    memory = np.empty(size + 64, np.uint8)
    return torch.from_numpy(np.ndarray(shape, np.float32, memory, -memory.__array_interface__["data"][0] % 64))


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _fits_bfloat16(weight: Tensor) -> bool:
    # Every rollout does this for every weight, and NumPy looks at the low bits several times faster than torch.
    bits = weight.detach().float().numpy().view(np.uint32)
    return not np.bitwise_or.reduce(bits, axis=None) & 0xFFFF


class Kernels:
    """The compiled library, with methods that call it on float32 tensors."""

    def __init__(self, file: Path) -> None:
        library = ctypes.CDLL(str(file))
        types: dict[str, Any] = {"p": c_void_p, "i": c_int64, "f": c_float}
        self._functions = {name: library[name] for name in _SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes = [*map(types.__getitem__, _SIGNATURES[name]), c_int]
        self._panel_width = c_int.in_dll(library, "panel_width").value
        self._lanes = c_int.in_dll(library, "lanes").value
        self.has_bfloat16 = bool(c_int.in_dll(library, "has_bfloat16").value)

    def _call(self, name: str, *arguments: object) -> None:
        """Call a function of the library. It reads a contiguous copy of any tensor that is not contiguous."""
        kept = [x.contiguous() if isinstance(x, Tensor) else x for x in arguments]
        self._functions[name](*[_address(x) if isinstance(x, Tensor) else x for x in kept], torch.get_num_threads())

    def pack(self, weight: Tensor, up: Tensor, down: Tensor) -> Layer:
        """Lay out a layer whose matrix is `weight + up @ down`. A weight of type bfloat16 is multiplied in that type.

        Most checkpoints hold bfloat16 values. Those are stored in 16 bits, which halves what is read and loses nothing.
        """
        (outputs, inputs), rank = weight.shape, len(down)
        is_bfloat16 = weight.dtype == torch.bfloat16
        paired = inputs % 2 == 0 and (is_bfloat16 or _fits_bfloat16(weight))
        matrices = weight.bfloat16() if paired else weight.float(), up.float(), down.float()
        columns = _round_up(outputs, self._panel_width)
        weight_words, up_words = columns * (inputs >> paired), columns * rank
        memory = _empty(weight_words + up_words + inputs * _round_up(rank, self._lanes))
        starts = [memory.data_ptr() + 4 * words for words in (0, weight_words, weight_words + up_words)]
        layer = Layer(*starts, inputs, outputs, rank, paired, paired and is_bfloat16 and self.has_bfloat16)
        layer.owner = memory  # keeps the memory alive
        self._call("pack", byref(layer), *map(_matrix, matrices))
        return layer

    def linear(self, x: Tensor, layer: Layer, scale: float = 1, total: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the layer's output, added to any `total` in place, and `scale * x @ down.T`, which `up` then takes.

        The second has whole vectors, so it may end in columns of zeros.
        """
        *batch, inputs = x.shape
        if inputs != layer.inputs:
            raise ValueError(f"A layer with {layer.inputs} inputs was given {inputs}.")
        x = x.float()
        output = _empty(*batch, layer.outputs) if total is None else total.contiguous()
        low_rank = _empty(*batch, _round_up(layer.rank, self._lanes))
        self._call("linear", byref(layer), scale, x, x.numel() // inputs, low_rank, output, total is not None)
        return output, low_rank

    def transposed_product(self, a: Tensor, b: Tensor) -> Tensor:
        """Return `a.T @ b`."""
        output = _empty(a.shape[1], b.shape[1])
        self._call("transposed_product", a, b, output, a.shape[1], *b.shape)
        return output

    def gate(self, gate: Tensor, up: Tensor, in_bfloat16: bool = False) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return `silu(gate) * up`, and the two arguments for `gate_backward`.

        Those are `gate` and `up`, or with `in_bfloat16` one tensor that holds both, and None.
        """
        output, pairs = _empty(*gate.shape), _empty(*gate.shape) if in_bfloat16 else None
        self._call("gate", gate, up, output, pairs, gate.numel())
        return (output, gate, up) if pairs is None else (output, pairs, None)

    def gate_backward(self, gate: Tensor, up: Tensor | None, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of `gate` and `up`, and the output again. The first overwrites `grad`."""
        gate_grad, up_grad, output = grad.contiguous(), _empty(*gate.shape), _empty(*gate.shape)
        self._call("gate_backward", gate, up, gate_grad, up_grad, output, gate.numel())
        return gate_grad, up_grad, output

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor, sign: int = 1, in_place: int | None = None) -> Tensor:
        """Return heads shaped (..., heads, dim) rotated by their positions, or back if `sign` is -1.

        With `in_place`, only so many of each token's first heads are rotated, and they are overwritten.
        """
        *_, count, dim = heads.shape
        if cos.numel() * count != heads.numel():
            raise ValueError(f"Heads of the shape {tuple(heads.shape)} were given angles of {tuple(cos.shape)}.")
        output = heads.contiguous() if in_place else _empty(*heads.shape)
        self._call("rotate", heads, cos, sin, output, cos.numel() // dim, count, dim, in_place or count, sign)
        return output

    def norm(self, x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        """Return an RMS norm's output, and the factor by which it scaled each row."""
        output, factors = _empty(*x.shape), _empty(*x.shape[:-1])
        self._call("norm", x, weight, output, factors, factors.numel(), len(weight), epsilon)
        return output, factors

    def norm_backward(self, normed: Tensor, weight: Tensor, factors: Tensor, grad: Tensor) -> Tensor:
        output = _empty(*normed.shape)
        self._call("norm_backward", normed, weight, factors, grad, output, factors.numel(), len(weight))
        return output

    def attend_in_tree(
        self, tree: Tree, inputs: Sequence[Tensor], scale: float, window: int | None, grad: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Return the output for queries, keys and values that are shaped (tokens, heads, dim).

        With the `grad` of that output, return the gradients of the three instead.
        """
        query, key, value = (x.contiguous() for x in inputs)
        tokens, kv_heads, dim = key.shape
        if (tokens, len(query), value.shape) != (len(tree.positions), tree.queries, key.shape):
            raise ValueError(f"A row of {len(tree.positions)} tokens was given {len(query)} queries and {tokens} keys.")
        # Each share has gradients of its own, so their number is limited even where that leaves a thread less work.
        threads = torch.get_num_threads()
        shares = min(math.lcm(threads, kv_heads) // kv_heads, math.ceil(2 * threads / kv_heads))
        pointers = map(_address, (tree.positions, tree.query_of, query, key, value))
        row = _Tree(*pointers, tokens, tree.longest, query.shape[1], kv_heads, dim, window or tokens, shares, scale)
        output = _empty(*query.shape)
        kv_grads = None if grad is None else _empty(shares, 2, *key.shape)
        self._call("attend_in_tree", byref(row), grad, output, kv_grads)
        return (output,) if kv_grads is None else (output, *kv_grads.sum(0))

    def attend(
        self,
        token: Sequence[Tensor],  # its queries, keys and values, each shaped (rows, heads, 1, dim)
        shared: tuple[Tensor, Tensor, Tensor],  # keys, values and mask, shaped as in engines/kv_cache.py
        own: tuple[Tensor, Tensor, Tensor],  # the mask's length says how much of the other two is filled
        sources: Tensor,  # for each kv head of each row, its index in the shared keys and values
        scale: float,
    ) -> Tensor:
        """Write a token's keys and values in the last filled place of `own`, and return its attention's output."""
        rows, heads, _, dim = token[0].shape
        kv_heads = token[1].shape[1]
        parts = [
            x if x.stride()[1::2] == (dim, 1) and x.dtype == torch.float32 else x.float().contiguous() for x in token
        ]
        output = _empty(rows, 1, heads, dim)
        places = [value for x in parts for value in (x.data_ptr(), x.stride(0))]
        sizes = len(sources), kv_heads, heads // kv_heads, dim, shared[2].shape[-1], own[2].shape[-1], own[0].shape[1]
        self._call("attend", *places, *shared, *own, sources, output, *sizes, scale)
        return output


def _gcc(*arguments: str | Path) -> str:
    """Run gcc, and return its output. torch uses gcc's OpenMP, and another compiler's threads would fight with it."""
    done = subprocess.run(["gcc", *arguments], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(done.stderr)
    return done.stdout


def build(folder: Path, flags: tuple[str, ...] = FLAGS) -> Kernels:
    # The macros name the compiler and the CPU's features, so machines that share a home folder get a file each.
    macros = sorted(_gcc(*flags, "-dM", "-E", "-xc", "/dev/null").splitlines())
    digest = hashlib.sha256(repr((flags, macros, [source.read_bytes() for source in SOURCES])).encode()).hexdigest()
    file = folder / f"kernels-{digest[:16]}.so"
    with suppress(OSError):
        return Kernels(file)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # several ranks may build at once
        built = Path(scratch, file.name)
        _gcc(*flags, *(source for source in SOURCES if source.suffix == ".c"), "-o", built)
        flush(built)
        built.replace(file)
    return Kernels(file)


@cache
def load_kernels() -> Kernels | None:
    """Build and load the kernels, or return None where they cannot be built."""
    if sys.platform != "linux":
        return None
    with suppress(OSError):
        return build(cache_folder().absolute())
    try:
        with tempfile.TemporaryDirectory() as folder:  # the home folder may be read-only
            return build(Path(folder))
    except OSError as error:
        note(
            f"The run takes a slower path, as its kernels did not build ({first_line(error)}). Install gcc 9 or newer."
        )
        return None
