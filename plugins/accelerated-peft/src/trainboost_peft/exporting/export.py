"""One export. Any refusal comes before the weights load, and its file is checked before it is put in place."""

import shlex
from copy import deepcopy
from pathlib import Path
from typing import Any

from trainboost import ConfigurationError, UnsupportedModelError
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.models.adapters import rewrites_base
from trainboost_kit.models.files import absolute_name, is_gguf, read_tokenizer
from trainboost_kit.models.generation import stop_tokens
from trainboost_kit.models.loading import skeleton
from trainboost_kit.models.saved import SavedModel
from trainboost_peft.exporting import llama_cpp, weights
from trainboost_peft.exporting.chat import Chat
from trainboost_peft.exporting.checks import Checker, read_lora_back
from trainboost_peft.exporting.modelfile import go_template, modelfile, ollama_uses_ours
from trainboost_peft.exporting.tower import tower_keys, tower_tensors
from trainboost_peft.exporting.writer import write_gguf
from trainboost_peft.gguf.families import FAMILIES, NAMES, settings_of
from trainboost_peft.gguf.links import links_of
from trainboost_peft.gguf.opening import open_file
from trainboost_peft.gguf.vocabulary import keys_of, pre_tokenizer_name

# A GGUF base's keys are copied, except those about its own encoding, or about layers that we don't write.
_NOT_INHERITED = ("split.", "quantize.", "general.file_type", "general.quantization_version", "general.alignment")
_BY_LAYER = ("nextn_predict_layers", "recurrent_layers")
_CHECKED = "Checked in llama.cpp: chats, non-Latin text and added tokens get the same ids, and each stop token stops."
_READ_BACK = "llama-server is not on the PATH, so the file was only read back"


def tower_path(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


class Export:
    def __init__(self, saved: SavedModel, name: str, kind: str, is_adapter: bool) -> None:
        self._saved, self._name, self._kind, self._is_adapter = saved, name, kind, is_adapter
        self._config = deepcopy(saved.config.get_text_config())
        self._base = open_file(saved.base, revision=saved.revision) if is_gguf(saved.base) else None
        if saved.is_classifier:
            raise ConfigurationError(
                f"{saved.name} scores texts, and only language models are exported. Use `trainboost merge`."
            )
        if self._config.model_type not in FAMILIES:
            raise self._refusal(f"it is a {self._config.model_type} model, and only {NAMES} models are written")
        self._architecture = FAMILIES[self._config.model_type].architecture
        self._chat = Chat(saved.load_tokenizer(), saved.training.prompt_form)
        self._keys([])  # which refuses settings and tokenizers that GGUF can't store
        self.template = self._template_for_base() if is_adapter else None
        """The chat template to write beside a GGUF LoRA, if the base's would give other prompts than training's."""
        has_tower = not is_adapter and saved.config.get_text_config() is not saved.config
        self.tower = tower_keys(saved) if has_tower else None
        """The keys of the vision tower's file, if `write` also writes one, at `tower_path`."""
        self.notes = []
        if has_tower and not self.tower:
            self.notes.append(f"The file takes no pictures. For the tower, {self._converting('mmproj.gguf --mmproj')}")
        if self._chat.form != "chat" and self._chat.tokenizer.chat_template:
            self.notes.append(
                "It was trained without its chat template, so the file's template only joins the messages."
            )
        if go_template(self._chat) is None:
            self.notes.append("The chat template can't be translated for Ollama, so the Modelfile has none.")

    def write(self, model: Model, path: Path, prompts: list[str]) -> str:
        """Writes the file, and temporary ones beside it. Returns what the check found."""
        self._config.vocab_size = len(model.get_input_embeddings().weight)
        self._config.architectures, self._config.quantization_config = None, None
        self._stops = stop_tokens(self._chat.tokenizer, model.generation_config)
        self._links = links_of(skeleton(self._config))
        has_base = bool(self._saved.adapter) and not rewrites_base(self._saved.adapter)
        checker = Checker(model, self._chat, self._stops, prompts, has_base)
        report = (self._write_adapter if self._is_adapter else self._write_model)(model, path, checker)
        if self.tower:
            tensors = tower_tensors(self._saved.whole or causal_lm(model), self.tower["clip.vision.block_count"])
            write_gguf(tower_path(path), self.tower, {}, [*tensors], "F32" if self._kind in ("F32", "BF16") else "F16")
            if llama_cpp.is_installed("server"):
                with llama_cpp.serving(path, checker.context, ["--mmproj", tower_path(path)]):
                    self.notes.append("llama.cpp loads the vision tower. Its answers about pictures weren't compared.")
        return report

    def llama_cpp_flags(self, output: Path, template: Path) -> list[str]:
        """What follows `-m` in the command that the user is shown."""
        if self._is_adapter:
            return ["BASE.gguf", "--lora", str(output), *self._lora_flags(template)]
        return [str(output), *(["--mmproj", str(tower_path(output))] if self.tower else [])]

    def _lora_flags(self, template: Path) -> list[str]:
        """What llama.cpp needs beside a LoRA and its base, to prompt as training did."""
        flags = ["--chat-template-file", str(template)] if self.template else []
        stated = self._base.metadata if self._base else None
        if stated and (split := pre_tokenizer_name(stated)) not in ("default", stated.get("tokenizer.ggml.pre")):
            flags += ["--override-kv", f"tokenizer.ggml.pre=str:{split}"]
        return flags

    def modelfile(self, filename: str) -> str:
        base = absolute_name(self._base.name) if self._base else "./base.gguf"
        model, adapter = (base, f"./{filename}") if self._is_adapter else (f"./{filename}", None)
        stops = [self._chat.tokenizer.decode([each]) for each in self._stops]
        tower = f"./{tower_path(Path(filename))}" if self.tower else None
        return modelfile(model, adapter, self._chat, stops, self._config.max_position_embeddings, tower)

    def _template_for_base(self) -> str | None:
        base = read_tokenizer(self._saved.base, revision=self._saved.revision)
        if self._chat.prompts_like(base):
            return None
        if not ollama_uses_ours(self._chat, base.get_chat_template() if base.chat_template else ""):
            raise ConfigurationError(
                f"{self._saved.name} was trained on other prompts than its base's chat template gives. A GGUF LoRA "
                "holds no template, and Ollama would use the base's. Drop --adapter_only, to export the whole model."
            )
        return self._chat.template

    def _write_model(self, model: Model, path: Path, checker: Checker) -> str:
        if self._kind in llama_cpp.QUANT_TYPES:  # an F16 file checks the conversion, and the other what rounding costs
            self._write_whole(model, dense := path.with_name(f"F16-{path.name}"), "F16")
            llama_cpp.quantize(dense, path, self._kind)
            precisions = {dense: "16 bits", path: "fewer bits"}
        else:
            self._write_whole(model, path, self._kind)
            precisions = {path: "8 bits" if self._kind == "Q8_0" else "16 bits"}
        if not llama_cpp.is_installed("server"):
            results = [checker.read_back(*each) for each in precisions.items()]
            return f"{_READ_BACK}: its token ids and stop tokens are the trained model's.\n{results[-1]}"
        for file, precision in precisions.items():
            with llama_cpp.serving(file, checker.context) as server:
                result = checker.in_llama_cpp(server, precision)
        return f"{_CHECKED}\n{result}\nIts answer to the first prompt begins: {checker.answer!r}"

    def _write_adapter(self, model: Model, path: Path, checker: Checker) -> str:
        alpha = float(self._saved.adapter.lora_alpha or 1)
        keys = self._general_keys("adapter") | {"adapter.type": "lora", "adapter.lora.alpha": alpha}
        weights.check_all_held(model, self._links, self._saved.name)
        if not (tensors := [*weights.lora_tensors(model, self._links, alpha)]):
            raise ConfigurationError(f"{self._saved.name} adapts nothing in the language model, so there is no LoRA.")
        write_gguf(path, keys, {}, tensors, self._kind)
        if self._base is None:
            self.notes.append(f"The Modelfile expects a GGUF of {self._saved.base} beside it, as base.gguf.")
        if not llama_cpp.is_installed("server"):
            read_lora_back(path, weights.adapted_layers(model, self._links))
            return f"{_READ_BACK}: each layer's update is the adapter's."
        base = Path(self._base.name) if self._base else path.with_name(f"base-{path.name}")
        if self._base is None:
            self._write_whole(model, base, "F16", is_merged=False)
        template = path.with_suffix(".jinja")
        template.write_text(self._chat.template, encoding="utf-8")
        with llama_cpp.serving(base, checker.context, ["--lora", f'"{path}"', *self._lora_flags(template)]) as server:
            result = checker.in_llama_cpp(server, "8 bits" if self._base or self._kind == "Q8_0" else "16 bits")
        return f"{_CHECKED}\n{result}"

    def _write_whole(self, model: Model, path: Path, kind: str, is_merged: bool = True) -> None:
        tensors, factors = weights.whole_tensors(model, self._links, is_merged), settings_of(self._config)[1]
        if factors is not None:
            tensors.append(weights.PendingTensor("rope_freqs.weight", (len(factors),), factors.detach))
        write_gguf(path, self._keys(self._stops), self._base.types if self._base else {}, tensors, kind)

    def _general_keys(self, file_type: str) -> dict[str, Any]:
        return {"general.architecture": self._architecture, "general.type": file_type, "general.name": self._name}

    def _keys(self, stops: list[int]) -> dict[str, Any]:
        config, chat, stated = self._config, self._chat, self._base.metadata if self._base else {}
        inherited = {
            key: each
            for key, each in stated.items()
            if not key.startswith(_NOT_INHERITED) and not key.endswith(_BY_LAYER)
        }
        try:
            settings = {f"{self._architecture}.{key}": each for key, each in settings_of(config)[0].items()}
            vocabulary = keys_of(chat.tokenizer, config.vocab_size, stops, chat.form == "chat", inherited)
        except ValueError as error:
            raise self._refusal(str(error)) from None
        named = chat.tokenizer.chat_template if chat.form == "chat" else None
        others = {key: each for key, each in named.items() if key != "default"} if isinstance(named, dict) else {}
        templates = {f"tokenizer.chat_template.{key}": chat.as_trained(each) for key, each in others.items()}
        default = {"tokenizer.chat_template": chat.template, "tokenizer.chat_templates": [*others]}
        ends = {"tokenizer.ggml.add_bos_token": chat.adds_bos, "tokenizer.ggml.add_eos_token": False}
        return inherited | self._general_keys("model") | settings | vocabulary | templates | default | ends

    def _refusal(self, cause: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"Can't export {self._saved.name}: {cause}. Instead, {self._converting('model.gguf')}"
        )

    def _converting(self, output: str) -> str:
        folder, merge = shlex.quote(self._saved.name), ""
        if self._saved.adapter:
            folder, merge = "merged", f"trainboost merge --model {folder} --output merged && "
        return f"try llama.cpp's source:\n  {merge}python convert_hf_to_gguf.py {folder} --outfile {output}"
