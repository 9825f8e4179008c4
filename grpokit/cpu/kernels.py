"""Compile kernels.c for this CPU, once, and call it on tensors."""

import ctypes
import hashlib
import subprocess
import sys
import tempfile
from contextlib import suppress
from ctypes import POINTER, c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from grpokit.console import note
from grpokit.errors import first_line
from grpokit.files import cache_folder, flush

SOURCE = Path(__file__).with_suffix(".c")
FLAGS = ("-O3", "-march=native", "-fopenmp", "-fPIC", "-shared")


class Matrix(ctypes.Structure):
    """A weight as the kernel reads it. See kernels.c."""

    _fields_ = [("words", c_void_p), *((name, c_int64) for name in ("panels", "depth", "paired", "rounds"))]


def _fits_bfloat16(weight: Tensor) -> bool:
    # Every rollout does this for every weight, and NumPy looks at the low bits several times faster than torch.
    bits = weight.detach().float().numpy().view(np.uint32)
    return not np.bitwise_or.reduce(bits, axis=None) & 0xFFFF


class Kernels:
    """The compiled library of kernels.c, with methods that call it on tensors."""

    def __init__(self, file: Path) -> None:
        self._library = library = ctypes.CDLL(str(file))
        library.linear.argtypes = [POINTER(Matrix), c_void_p, POINTER(Matrix), c_void_p, c_int64, c_void_p, c_int]
        library.attend.argtypes = [*[c_void_p] * 9, *[c_int64] * 6, c_float, c_int]
        self._panel_width = c_int.in_dll(library, "panel_width").value
        self.has_bfloat16 = bool(c_int.in_dll(library, "has_bfloat16").value)

    def pack(self, weight: Tensor) -> Matrix:
        """Lay an (outputs, inputs) matrix out for `linear`. One of type bfloat16 is multiplied in that type.

        Most checkpoints hold bfloat16 values. Those are stored in 16 bits, which halves what is read and loses nothing.
        """
        is_bfloat16 = weight.dtype == torch.bfloat16
        paired = weight.shape[1] > 0 and weight.shape[1] % 2 == 0 and (is_bfloat16 or _fits_bfloat16(weight))
        words = (weight.bfloat16().contiguous() if paired else weight.float()).view(torch.int32)
        missing = -len(words) % self._panel_width
        if missing:
            words = torch.cat([words, words.new_zeros(missing, words.shape[1])])
        panels = words.unflatten(0, (len(words) // self._panel_width, self._panel_width)).mT.contiguous()
        rounds = paired and is_bfloat16 and self.has_bfloat16
        matrix = Matrix(panels.data_ptr(), len(panels), words.shape[1], paired, rounds)
        matrix.owner = panels  # keeps the memory alive
        return matrix

    def linear(self, x: Tensor, base: Matrix, down: Tensor, up: Matrix) -> Tensor:
        """Multiply by a packed matrix. The result has whole panels, so it may end in columns of zeros."""
        x = x.float().contiguous()
        inputs = base.depth << base.paired  # a paired word holds two inputs
        if x.shape[-1] != inputs:
            raise ValueError(f"A layer with {inputs} inputs was given {x.shape[-1]}.")
        output = x.new_empty(*x.shape[:-1], base.panels * self._panel_width)
        rows = x.numel() // x.shape[-1]
        self._library.linear(base, down.data_ptr(), up, x.data_ptr(), rows, output.data_ptr(), torch.get_num_threads())
        return output

    def attend(
        self,
        queries: Tensor,  # (streams, heads, dim): a stream is one kv head of one row
        shared: tuple[Tensor, Tensor, Tensor],  # keys, values and mask, shaped as in engines/kv_cache.py
        own: tuple[Tensor, Tensor, Tensor],  # the mask's length says how much of the other two is filled
        sources: Tensor,  # for each stream, its index in the shared keys and values
        scale: float,
    ) -> Tensor:
        inputs = [tensor.contiguous() for tensor in (queries, *shared, *own, sources)]
        output = torch.empty_like(inputs[0])
        pointers = [tensor.data_ptr() for tensor in (*inputs, output)]
        lengths = shared[2].shape[-1], own[2].shape[-1], own[0].shape[1]
        self._library.attend(*pointers, *queries.shape, *lengths, scale, torch.get_num_threads())
        return output


def _gcc(*arguments: str | Path) -> str:
    """Run gcc, and return its output. torch uses gcc's OpenMP, and another compiler's threads would fight with it."""
    done = subprocess.run(["gcc", *arguments], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(done.stderr)
    return done.stdout


def build(folder: Path, flags: tuple[str, ...] = FLAGS) -> Kernels:
    # The macros name the compiler and the CPU's features, so machines that share a home folder get a file each.
    macros = sorted(_gcc(*flags, "-dM", "-E", SOURCE).splitlines())
    digest = hashlib.sha256(repr((flags, macros, SOURCE.read_bytes())).encode()).hexdigest()
    file = folder / f"kernels-{digest[:16]}.so"
    with suppress(OSError):
        return Kernels(file)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # several ranks may build at once
        built = Path(scratch, file.name)
        _gcc(*flags, SOURCE, "-o", built)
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
        note(f"Rollouts take a slower path, because their kernels did not build ({first_line(error)}). Install gcc.")
        return None
