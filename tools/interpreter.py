"""Python as a tool. docs/code.md describes the sandbox that it runs in."""

from grpokit import run_python, sandboxed


@sandboxed
def python(code: str) -> str:
    """Run a Python program, and return what it prints. It has the standard library, and keeps nothing between calls.

    Args:
        code: The whole program.
    """
    ran = run_python(code)
    if ran.timed_out:
        raise TimeoutError("the program ran out of time")
    if ran.status:
        raise RuntimeError(ran.errors.strip().rpartition("\n")[2] or f"the program ended with status {ran.status}")
    return ran.output.rstrip() or "It printed nothing."
