"""`trainboost export`."""

import shlex
from argparse import Namespace
from pathlib import Path

from trainboost import ConfigurationError
from trainboost_kit.host.commands import Parser, check_model_path, explaining_load
from trainboost_kit.host.files import write_whole
from trainboost_peft.commands.folder import staging
from trainboost_peft.exporting import llama_cpp

_OWN_KINDS = ("F16", "BF16", "F32", "Q8_0")


def run(argv: list[str]) -> int:
    parser = Parser("export", "Write a GGUF file for llama.cpp and Ollama, and check that it answers as trained.")
    add, kinds = parser.add_argument, (*_OWN_KINDS, *llama_cpp.KINDS)
    add("--model", required=True, metavar="NAME", help="an adapter or a whole model")
    add("--output", required=True, type=Path, metavar="FILE", help="a new .gguf file; a Modelfile goes beside it")
    add("--quant", type=str.upper, choices=kinds, default="F16", metavar="TYPE",
        help=f"{', '.join(_OWN_KINDS)}, or by llama.cpp {', '.join(llama_cpp.KINDS)} (default: F16)")  # fmt: skip
    add("--adapter_only", action="store_true", help="write a GGUF LoRA, for a base that you have already")
    add("--prompt", nargs="+", default=[], metavar="TEXT", help="for the check; yours show best what was learned")
    add("--base", metavar="NAME", help="where the base model is now (default: where the adapter says)")
    add("--as_is", action="store_true", help="take the base as it is: don't quantise it as in training, or compare it")
    flags = parser.parse_args(argv)
    for name in filter(None, (flags.model, flags.base)):
        check_model_path(name)
    if flags.output.suffix.lower() != ".gguf" or '"' in flags.output.name or not flags.output.name.isprintable():
        parser.error("--output must name a .gguf file, with no quote or control character, such as model.gguf")
    if flags.quant in llama_cpp.KINDS and flags.adapter_only:
        parser.error(f"A GGUF LoRA is in one of {', '.join(_OWN_KINDS)}. Drop --quant")
    if flags.quant in llama_cpp.KINDS and not llama_cpp.is_installed("quantize"):
        raise ConfigurationError(
            f"{flags.quant} needs llama-quantize on the PATH. Run `{llama_cpp.INSTALL}`, or use --quant Q8_0."
        )
    # Another export's Modelfile, or the user's own, stays.
    names = flags.output.with_name("Modelfile"), flags.output.with_suffix(".Modelfile")
    recipe = names[names[0].exists()]
    for path in filter(Path.exists, (flags.output, recipe)):
        raise ConfigurationError(f"{path} exists already. Choose another --output, or remove it.")
    with staging(flags.output.resolve()) as staged:
        text = _export(flags, staged)
    write_whole(recipe, text)
    output, size = shlex.quote(str(flags.output)), flags.output.stat().st_size / 1e6
    print(f"Saved {flags.output} ({size:,.1f} MB) and {recipe}. Try it:")
    print(f"  llama-cli -m {f'BASE.gguf --lora {output}' if flags.adapter_only else output}")
    print(f"  ollama create tuned -f {shlex.quote(str(recipe))} && ollama run tuned")
    return 0


def _export(flags: Namespace, path: Path) -> str:
    """Gives the Modelfile."""
    from jinja2 import TemplateError

    from trainboost_kit.models.saved import SavedModel
    from trainboost_peft.commands.trained import check_foldable, load_checked
    from trainboost_peft.exporting.checks import PROMPTS
    from trainboost_peft.exporting.export import Export
    from trainboost_peft.exporting.weights import check_lora

    with explaining_load(flags.model):
        saved = SavedModel(flags.model, base=flags.base, as_is=flags.as_is)
    if saved.adapter:
        check_foldable(saved)
    elif flags.adapter_only or flags.base:
        raise ConfigurationError(f"{flags.model} holds no adapter. Drop --{'base' if flags.base else 'adapter_only'}.")
    if flags.adapter_only:
        check_lora(saved.adapter, saved.shapes, flags.model)
    try:
        with explaining_load(flags.model, base=saved.base):
            export = Export(saved, path.stem, flags.quant, flags.adapter_only)
        report = export.write(load_checked(saved, flags.as_is)[0], path, [*filter(str.strip, flags.prompt), *PROMPTS])
    except TemplateError as error:
        raise ConfigurationError(
            f"The chat template of {flags.model} fails on a plain chat: {error}. Mend it."
        ) from None
    except OSError as error:
        raise ConfigurationError(f"Can't write {flags.output}: {error}. Free some disk, or choose another.") from None
    print(report, *export.notes, sep="\n")
    return export.modelfile(path.name)
