"""Write a run's model for other programs to load, and check it against the model that was trained."""

from pathlib import Path

from grpokit.cli.project import add_run_argument
from grpokit.config.command_line import Parser, count
from grpokit.errors import InputError
from grpokit.export.llama_cpp import QUANTISATIONS, program
from grpokit.files import check_writable
from grpokit.runs.opening import open_run


def main(arguments: list[str]) -> None:
    parser = Parser("export", __doc__)
    add_run_argument(parser)
    parser.add_argument("--format", choices=("merged", "gguf"), default="merged", help="merged is for transformers")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True)
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="of merged (default float32)")
    parser.add_argument("--quantization", type=str.lower, choices=QUANTISATIONS, help="of gguf (default q8_0)")
    parser.add_argument("--problems", metavar="N", type=count, default=16, help="to check the export on (default 16)")
    parser.add_argument(
        "--base", metavar="MODEL", help="merge into this model, and not into the base as it was trained"
    )
    parser.add_argument("--accept_difference", action="store_true", help="keep an export that fails its check")
    parser.add_argument("--overwrite", action="store_true", help="replace files in DIR")
    options = parser.parse_args(arguments)
    is_gguf = options.format == "gguf"
    option_of_other_format = options.dtype if is_gguf else options.quantization
    if option_of_other_format:
        raise InputError("--dtype is for --format merged, and --quantization is for --format gguf. Remove one.")
    options.dtype = options.dtype or "float32"
    options.quantization = options.quantization or "q8_0"
    run, config = open_run(options.run, options.trust_remote_code)
    check_writable("--out", options.out)
    sources = (config.model_name, options.base or run.path, run.path / "adapter", run.record()["save_path"])
    is_taken = any((options.out / name).exists() for name in ("run.json", "adapter_config.json", "checkpoint.json"))
    if is_taken or options.out.resolve() in [Path(path).resolve() for path in sources]:
        raise InputError(f"--out: {options.out} holds a run, an adapter or the base model. Choose another folder.")
    if any(options.out.glob("[!.]*")) and not options.overwrite:
        raise InputError(f"--out: {options.out} is not empty. Pass --overwrite, or choose another folder.")
    if is_gguf:  # a missing program is reported before any weights load
        program("llama-quantize")
        program("llama-server")

    from grpokit.export.writing import export  # loads torch

    export(run, str(options.run), config, options.out, options)
