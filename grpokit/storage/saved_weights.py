"""Find saved weights: an adapter or a whole model, in a folder of its own, a checkpoint or a run."""

from pathlib import Path

from grpokit.errors import InputError
from grpokit.files import digest
from grpokit.storage.folder import RunFolder

WEIGHTS = "adapter_model.safetensors"
WEIGHT_FILES = (WEIGHTS, "model.safetensors", "model.safetensors.index.json")  # an adapter's, or a whole model's


def _candidates(folder: Path, key: str) -> list[Path]:
    """Return where a folder's weights may lie: in it, or where the run in it saved them."""
    if not (folder / "run.json").is_file():
        return [folder, folder / "adapter"]
    run = RunFolder(folder)
    record = run.record()
    if record.get("state") != "finished":  # any adapter there is from before the run was extended
        newest = [f", or name {path}" for path in run.checkpoints.by_step().values()][-1:]
        fix = f"Continue it, or end it with grpokit finish{''.join(newest)}."
        raise InputError(f"{key}: the run in {folder} has not finished. {fix}")
    saved = Path(record.get("save_path") or folder)
    # If the saved path lies in another run's folder, this run has been moved.
    is_moved = (saved.parent / "run.json").exists() and saved.parent != folder.resolve()
    return [folder / "adapter", folder / saved.name if is_moved else saved]


def find_adapter(path: str, key: str = "init_adapter") -> Path:
    for folder in _candidates(Path(path), key):
        if (folder / WEIGHTS).is_file() and (folder / "adapter_config.json").is_file():
            return folder
    raise InputError(
        f"{key}: {path} holds no {WEIGHTS} with its adapter_config.json. "
        "Name a PEFT adapter saved as safetensors, a checkpoint, or a finished run's folder."
    )


def find_weights(path: str, key: str) -> Path:
    """Return the folder of a whole model, such as full fine-tuning saves, or else of an adapter."""
    for folder in _candidates(Path(path), key):
        if (folder / "config.json").is_file() and not (folder / WEIGHTS).exists():
            return folder
    return find_adapter(path, key)


def saved_weights(path: str | Path) -> str | None:
    """Return a fingerprint of the trained weights in a folder, which changes when they are saved anew."""
    for file in (Path(path) / name for name in WEIGHT_FILES):
        if file.is_file():
            return digest(file) if file.name == WEIGHT_FILES[0] else str(file.stat().st_mtime_ns)
    return None
