"""`trainboost export`."""

import shlex
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from trainboost import ConfigurationError
from trainboost_kit.host.commands import Parser, importing
from trainboost_kit.host.files import write_atomic
from trainboost_kit.host.progress import phase
from trainboost_kit.models.load_errors import check_model_path, explaining_load
from trainboost_peft.commands.folder import staging
from trainboost_peft.exporting import llama_cpp

if TYPE_CHECKING:
    from trainboost_peft.exporting.export import Export

_OWN_TYPES = ("F16", "BF16", "F32", "Q8_0")


def run(argv: list[str]) -> int:
    parser = Parser("export", "Write a GGUF file for llama.cpp and Ollama, and check that it answers as trained.")
    add, kinds = parser.add_argument, (*_OWN_TYPES, *llama_cpp.QUANT_TYPES)
    add("--model", required=True, metavar="NAME", help="an adapter or a whole model")
    add("--output", required=True, type=Path, metavar="FILE", help="a new .gguf file; a Modelfile goes beside it")
    add("--quant", type=str.upper, choices=kinds, default="F16", metavar="TYPE",
        help=f"{', '.join(_OWN_TYPES)}, or by llama.cpp {', '.join(llama_cpp.QUANT_TYPES)} (default: F16)")  # fmt: skip
    add("--adapter_only", action="store_true", help="write a GGUF LoRA, for a base that you have already")
    add("--prompt", nargs="+", default=[], metavar="TEXT", help="for the check; prompts like your data test it best")
    add("--base", metavar="NAME", help="where the base model is now (default: where the adapter says)")
    add("--as_is", action="store_true", help="take the base as it is: don't quantise it as in training, or compare it")
    flags = parser.parse_args(argv)
    for name in filter(None, (flags.model, flags.base)):
        check_model_path(name)
    if flags.output.suffix.lower() != ".gguf" or '"' in flags.output.name or not flags.output.name.isprintable():
        parser.error("--output must name a .gguf file, with no quote or control character, such as model.gguf")
    if flags.quant in llama_cpp.QUANT_TYPES and flags.adapter_only:
        parser.error(f"A GGUF LoRA is in one of {', '.join(_OWN_TYPES)}. Drop --quant")
    if flags.quant in llama_cpp.QUANT_TYPES and not llama_cpp.is_installed("quantize"):
        raise ConfigurationError(
            f"{flags.quant} needs llama-quantize on the PATH. Run `{llama_cpp.INSTALL}`, or use --quant Q8_0."
        )
    # An existing Modelfile is never overwritten.
    names = flags.output.with_name("Modelfile"), flags.output.with_suffix(".Modelfile")
    modelfile = names[names[0].exists()]
    _refuse_existing(flags.output, modelfile)
    with staging(flags.output.resolve()) as staged:
        export = _export(flags, staged, template := flags.output.with_suffix(".jinja"))
    write_atomic(modelfile, export.modelfile(flags.output.name))
    if export.template:
        write_atomic(template, export.template)
    size = flags.output.stat().st_size / 1e6
    print(f"Saved {flags.output} ({size:,.1f} MB) and {modelfile}. Try it:")
    print(f"  llama-cli -m {shlex.join(export.llama_cpp_flags(flags.output, template))}")
    print(f"  ollama create tuned -f {shlex.quote(str(modelfile))} && ollama run tuned")
    if flags.adapter_only:
        print("Recent releases of Ollama take no LoRA. For those, export without --adapter_only.")
    return 0


def _refuse_existing(*paths: Path) -> None:
    for path in filter(Path.exists, paths):
        raise ConfigurationError(f"{path} exists already. Choose another --output, or remove it.")


def _export(flags: Namespace, path: Path, template: Path) -> "Export":
    with importing():
        from jinja2 import TemplateError

        from trainboost_kit.models.saved import SavedModel
        from trainboost_peft.commands.trained import check_foldable, load_checked
        from trainboost_peft.exporting.checks import PROMPTS
        from trainboost_peft.exporting.export import Export, tower_path
        from trainboost_peft.exporting.weights import check_lora

    with explaining_load(flags.model, base=flags.base):
        saved = SavedModel(flags.model, base=flags.base, as_is=flags.as_is)
    if saved.adapter:
        check_foldable(saved)
    elif flags.adapter_only or flags.base:
        raise ConfigurationError(f"{flags.model} holds no adapter. Drop --{'base' if flags.base else 'adapter_only'}.")
    if flags.adapter_only:
        check_lora(saved.adapter, saved.shapes, flags.model)
    try:
        with explaining_load(flags.model, base=saved.base), phase("Reading the tokenizer"):
            export = Export(saved, path.stem, flags.quant, flags.adapter_only)
        if export.template:
            _refuse_existing(template)
        if export.tower:
            _refuse_existing(tower_path(flags.output))
        model = load_checked(saved, flags.as_is, with_tower=bool(export.tower))[0]
        report = export.write(model, path, [*filter(str.strip, flags.prompt), *PROMPTS])
        if export.tower:
            tower_path(path).replace(tower_path(flags.output))
    except TemplateError as error:
        raise ConfigurationError(
            f"The chat template of {flags.model} fails on a plain chat: {error}. Fix it."
        ) from None
    except OSError as error:
        raise ConfigurationError(f"Can't write {flags.output}: {error}. Free some disk, or choose another.") from None
    print(report, *export.notes, sep="\n")
    return export
