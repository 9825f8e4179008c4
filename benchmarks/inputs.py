"""Measure the judge and the data reader on hostile input."""

import gzip
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rewards
from grpokit import AnswerFormat

MEGABYTE = 1 << 20
MEMORY_CAP = 1 << 30


def pay(texts: list[str], golds: list[str]) -> float:
    """Return the seconds that all five default rewards take."""
    started = time.perf_counter()
    rewards.correctness_reward_func(texts, texts, golds)
    for name in ("xmlcount", "soft_format", "strict_format", "int"):
        getattr(rewards, f"{name}_reward_func")(texts)
    return time.perf_counter() - started


def measure_rewards() -> None:
    write = AnswerFormat().write
    texts = [write("First this.\nThen that.", str(n + n % 2)) for n in range(50_000)]
    rate = len(texts) / pay(texts, list(map(str, range(len(texts)))))
    print(f"numeric answers, half of them wrong: {rate:,.0f} a second")

    pieces = [
        "9",
        "9^",
        "1,",
        "1 ",
        "111 ",
        "1/",
        " ",
        "\n",
        "{",
        "\\boxed{",
        "\\frac{",
        "=",
        "a",
        "½",
        "<answer>",
        "</reasoning> ",
    ]
    bodies = [piece * (size // len(piece.encode())) for piece in pieces for size in (400, 9_000, MEGABYTE - 100)]
    bodies += ["(x+y+z+1)^{999}", "((99^{99})^{9999})^{99999}", "\\sqrt{" * 50 + "2" + "}" * 50, "\\int_0^1 e^{x^x} dx"]
    print(f"the first LaTeX answer, which starts math-verify: {pay([write('', '2^3')], ['8']):.1f} s")
    cases = [(text, gold) for body in bodies for text in (body, write("", body)) for gold in ("18", "\\sqrt{2}")]
    seconds, text = max((pay([text], [gold]), text) for text, gold in cases)
    print(f"the slowest of {len(cases)} hostile completions: {seconds:.2f} s, {text[:50]!r}")


def measure_files(folder: Path) -> None:
    aliases = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30))
    hostile = {
        "bomb.jsonl.gz": gzip.compress(b"\n" * (64 * MEGABYTE)) * 64,
        "long.jsonl.gz": gzip.compress(b"x" * (64 * MEGABYTE)) * 15,
        "array.json.gz": gzip.compress(b"[" + b"{}," * (16 * MEGABYTE)) * 15,
        "deep.json": b"[" * MEGABYTE + b"]" * MEGABYTE,
        "aliases.yaml": aliases.encode(),
    }
    for name, content in hostile.items():
        (folder / name).write_bytes(content)
        arguments = ["train", "--config"] if name.endswith(".yaml") else ["data"]
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "grpokit", *arguments, str(folder / name)],
            capture_output=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP)),
        )
        print(
            f"{name}, under a 1 GiB memory cap: exit status {done.returncode} in {time.perf_counter() - started:.1f} s"
        )


if __name__ == "__main__":
    measure_rewards()
    with tempfile.TemporaryDirectory() as temporary:
        measure_files(Path(temporary))
