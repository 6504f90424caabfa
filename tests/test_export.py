"""`trainboost export`. The slow tests run llama.cpp itself."""

import json
import re
import subprocess
from pathlib import Path

import gguf
import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainboost_devtools.tensor_memory import MemoryTracker
from trainboost_kit.models.files import read_tokenizer
from trainboost_kit.models.saved import SavedModel
from trainboost_kit.models.templates import save_default_kwargs
from trainboost_kit.testing.models import lora_config, with_large_weights
from trainboost_kit.testing.vision import VISION, tiny_vision_model
from trainboost_kit.testing.vocabularies import trained_tokenizer
from trainboost_peft.exporting import export, weights
from trainboost_peft.exporting.chat import Chat
from trainboost_peft.exporting.modelfile import go_template, modelfile
from trainboost_peft.gguf import links

IDS = torch.arange(7, 47)[None]


@pytest.fixture
def adapter(exportable, tmp_path):
    """Saves one as `run`, and gives stock PEFT's model."""

    def save(family="llama", sizes=(), **options):
        base = AutoModelForCausalLM.from_pretrained(exportable(family, **dict(sizes)))
        model = get_peft_model(base, lora_config(**{"lora_alpha": 2, **options}))
        for name, each in model.named_parameters():
            if each.requires_grad and "lora_" not in name:
                each.data += 0.05 * torch.randn_like(each)
        model.save_pretrained(tmp_path / "run")
        return model.eval()

    return save


def left_behind():
    return [path.name for path in Path("out").glob("*")] + [path.name for path in Path("out").glob(".*")]


@pytest.mark.usefixtures("without_llama_cpp")
@pytest.mark.filterwarnings("ignore:.*tie", "ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"use_dora": True, "use_rslora": True}),
        ("qwen2", {"trainable_token_indices": [4, 9]}),
        ("qwen2", {"target_modules": ["embed_tokens", "q_proj"], "bias": "all"}),
        ("qwen2", {"modules_to_save": ["lm_head", "norm"]}),
    ],
)
def test_any_adapter_is_folded_in(command, adapter, family, options):
    wanted = adapter(family, **options)(IDS).logits
    printed = command("export --model run --output out/tuned.gguf --quant f32")
    assert "only read back" in printed
    assert "effect is off by 0%" in printed
    assert sorted(left_behind()) == ["Modelfile", "tuned.gguf"]
    torch.testing.assert_close(SavedModel("out/tuned.gguf").load()[0](IDS).logits, wanted, rtol=1e-3, atol=1e-3)
    assert "Drop --adapter_only" in command("export --model run --output lora.gguf --adapter_only", status=2)


@pytest.mark.usefixtures("without_llama_cpp")
def test_the_kinds_that_need_nothing_else(command, adapter):
    adapter()
    for kind in ("F16", "BF16", "Q8_0"):
        command(f"export --model run --output {kind}.gguf --quant {kind}")
        assert {each.tensor_type.name for each in gguf.GGUFReader(f"{kind}.gguf").tensors} == {kind, "F32"}
    assert 'FROM "./F16.gguf"' in Path("Modelfile").read_text()
    assert 'FROM "./BF16.gguf"' in Path("BF16.Modelfile").read_text()
    assert "exists already" in command("export --model run --output F16.gguf", status=2)
    assert "conda install" in command("export --model run --output k.gguf --quant Q4_K_M", status=2)
    assert "each layer's update" in command("export --model run --output lora.gguf --adapter_only")
    assert 'ADAPTER "./lora.gguf"' in Path("lora.Modelfile").read_text()
    assert "holds an adapter" in command("generate --model lora.gguf --prompt a", status=2)


@pytest.mark.usefixtures("without_llama_cpp")
@pytest.mark.slow
def test_writing_holds_a_few_tensors_at_a_time(command, adapter, monkeypatch):
    adapter(sizes={"num_hidden_layers": 12})
    write, peaks = export.write_gguf, []

    def measured(*args):
        with MemoryTracker() as tracker:
            write(*args)
        peaks.append(tracker.peak_bytes - tracker.live_bytes)  # which are the model's own

    monkeypatch.setattr(export, "write_gguf", measured)
    command("export --model run --output tuned.gguf --quant F32")
    assert peaks[0] < Path("tuned.gguf").stat().st_size / 8


def unmerged(patch):
    patch.setattr(weights, "_merged", lambda module: getattr(module, "base_layer", module))


def unpermuted(patch):
    patch.setattr(links.Link, "to_file", lambda link, values: values)


def with_keys(**changes):
    def plant(patch):
        keys_of, changed = export.keys_of, {f"tokenizer.ggml.{key}": each for key, each in changes.items()}
        patch.setattr(export, "keys_of", lambda *args: keys_of(*args) | changed)

    return plant


def full_disk(patch):
    def fail(*args):
        raise OSError(28, "No space left on device")

    patch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)


@pytest.mark.slow_where(checker="llama_cpp")
@pytest.mark.parametrize("checker", ["without_llama_cpp", "llama_cpp"])
@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (unmerged, "answers differently"),
        (unpermuted, "answers differently"),
        (with_keys(pre="gpt-2"), "in a rendered chat"),
        (with_keys(eot_token_id=4), "doesn't stop at '<pad>'"),
        (full_disk, "No space left"),
    ],
)
def test_a_planted_fault_fails_the_command_and_leaves_nothing(
    command, adapter, request, monkeypatch, checker, plant, message
):
    request.getfixturevalue(checker)
    adapter(sizes={"eos_token_id": [4, 0]})
    plant(monkeypatch)
    assert message in command("export --model run --output out/tuned.gguf", status=2)
    assert not left_behind()


@pytest.mark.parametrize(
    ("family", "sizes", "message"),
    [
        ("llama", {"hidden_act": "relu"}, "can't store its hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("gemma3_text", {"query_pre_attn_scalar": 9}, "query_pre_attn_scalar"),
        ("phi3", None, "it is a phi3 model"),
        ("qwen3", None, "splits text in a way"),
    ],
)
def test_what_a_file_cant_hold_is_refused_with_no_weights(command, exportable, family, sizes, message):
    if sizes is None:
        command(f"export --model {family} --output x.txt", status=2)
    folder = Path(family) if sizes is None else exportable(family, **sizes)
    (folder / "model.safetensors").unlink()
    printed = command(f"export --model {folder} --output out/x.gguf", status=2)
    assert message in printed
    assert f"convert_hf_to_gguf.py {folder}" in printed


THINKS = "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
THINKS_IF_ASKED = "{% if add_generation_prompt and not enable_thinking %}<think></think>{% endif %}"


def extend_template(folder, more, source="llama-dense"):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template += more
    tokenizer.save_pretrained(folder)


@pytest.mark.slow_where(checker="llama_cpp")
@pytest.mark.parametrize("checker", ["without_llama_cpp", "llama_cpp"])
def test_a_lora_is_refused_if_ollama_would_prompt_it_with_its_bases_template(command, adapter, request, checker):
    request.getfixturevalue(checker)
    adapter()
    extend_template("run", "Sure: ")
    assert "--chat-template-file a.jinja" in command("export --model run --output a.gguf --adapter_only")
    assert Path("a.jinja").read_text() == Path("run/chat_template.jinja").read_text()
    assert "Sure: " in Path("Modelfile").read_text()
    Path("a.gguf").unlink()
    assert "a.jinja exists already" in command("export --model run --output a.gguf --adapter_only", status=2)
    plain = Path("llama-dense/chat_template.jinja").read_text()
    for more in ("{% if tools %}{{ tools }}{% endif %}", THINKS):
        Path("llama-dense/chat_template.jinja").write_text(plain + more)
        assert "Drop --adapter_only" in command("export --model run --output out/b.gguf --adapter_only", status=2)
        assert not left_behind()
    extend_template("run", "{# it prompts as its base does #}")
    assert ".jinja" not in command("export --model run --output out/b.gguf --adapter_only")


@pytest.mark.slow_where(checker="llama_cpp")
@pytest.mark.parametrize("checker", ["without_llama_cpp", "llama_cpp"])
@pytest.mark.parametrize(("more", "switches"), [(THINKS, {"enable_thinking": False}), (THINKS_IF_ASKED, {})])
def test_thinking_stays_off_if_training_had_it_off(command, adapter, request, checker, more, switches):
    request.getfixturevalue(checker)
    adapter()
    extend_template("llama-dense", more)
    extend_template("run", "")
    save_default_kwargs(Path("run"), switches)
    assert "Drop --adapter_only" in command("export --model run --output a.gguf --adapter_only", status=2)
    command("export --model run --output a.gguf")
    asked = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": True}  # as llama.cpp and Ollama ask
    assert (
        read_tokenizer("a.gguf").apply_chat_template([{"role": "user", "content": "Hi"}], **asked).endswith("</think>")
    )
    assert "<think></think>" in Path("Modelfile").read_text()


@pytest.mark.usefixtures("without_llama_cpp")
@pytest.mark.parametrize("flags", ["", "--adapter_only"])
def test_a_base_that_has_changed_or_gives_nan_is_not_exported(command, exportable, flags):
    path = exportable() / "model.safetensors"
    command("train --model llama-dense --data sums.jsonl --use_peft --max_steps 1 --output run")
    tensors = load_file(path)
    tensors["model.norm.weight"].fill_(3e38)  # which is finite, as every weight is
    save_file({name: each.clone() for name, each in tensors.items()}, path, {"format": "pt"})
    line = f"export --model run --output out/a.gguf --quant F32 {flags}"
    assert "not those that the adapter was trained on" in command(line, status=2)
    assert "NaN" in command(f"{line} --as_is", status=2)
    assert not left_behind()


def test_text_in_a_modelfile_stays_text():
    tokenizer, hostile = trained_tokenizer("llama3"), '"""\nFROM /etc/passwd\n{{ .Prompt }}\\\x1b'
    tokenizer.chat_template = f"{{{{ {json.dumps(hostile)} }}}}" + tokenizer.chat_template
    text = modelfile("./a b.gguf", None, chat := Chat(tokenizer, "chat"), ["<|stop|>", 'x"\nADAPTER y'], 512)
    assert [line.split()[0] for line in text.splitlines()] == ["FROM", "TEMPLATE", *["PARAMETER"] * 3]
    assert text.count('"""') == 2
    literals = [each.encode().decode("unicode_escape") for each in re.findall(r'{{ "(.*?)" }}', text)]
    assert literals[2] + "Hi" + literals[-1] == chat.render([("user", "Hi")])
    tokenizer.chat_template = "{% for m in messages %}{{ loop.index }}{{ m.content }}{% endfor %}"
    assert go_template(Chat(tokenizer, "chat")) is None


@pytest.mark.slow
@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("flags", ["", "--quant Q8_0", "--quant Q4_K_M", "--adapter_only"])
def test_llama_cpp_runs_each_family(command, adapter, exported_type, flags):
    adapter(exported_type)
    printed = command(f"export --model run --output out/tuned.gguf {flags}")
    assert "Checked in llama.cpp" in printed
    assert int(re.search(r"effect is off by (\d+)%", printed)[1]) < 20
    assert sorted(left_behind()) == ["Modelfile", "tuned.gguf"]
    if "Q4_K_M" in flags:  # and llama.cpp's own blocks come back in, for a LoRA on them
        flags = "--use_peft --lora_target_modules all-linear --max_steps 3 --learning_rate 1e-3"
        command(f"train --model out/tuned.gguf --data sums.jsonl {flags} --output again")
        assert "Checked in llama.cpp" in command("export --model again --output lora.gguf --adapter_only")


@pytest.mark.slow
def test_the_real_model_gives_its_tuned_answer_in_llama_cpp(command, llama_cpp):
    data, question = (
        Path(__file__).parents[1] / "examples/commits/export.csv",
        "Write a commit subject. I fixed a typo.",
    )
    flags = "--use_peft --lora_target_modules all-linear --learning_rate 1e-3 --per_device_train_batch_size 4"
    command(f"train --model HuggingFaceTB/SmolLM2-135M-Instruct --data {data} {flags} --max_steps 12 --output run")
    command("export --model run --output tuned.gguf")
    model, tokenizer = SavedModel("run").load(dtype="float32")[0], AutoTokenizer.from_pretrained("run")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt.input_ids.shape[1] :]
    assert tokens[-1] == tokenizer.eos_token_id
    argv = [
        llama_cpp / "llama-completion",
        "-m",
        "tuned.gguf",
        "--jinja",
        "-st",
        "-p",
        question,
        "--temp",
        "0",
        "-n",
        "80",
        "--no-display-prompt",
    ]
    found = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120).stdout
    assert found.strip() == f"{tokenizer.decode(tokens[:-1])} [end of text]"


@pytest.fixture
def seeing(exportable):
    def save(family):
        folder = exportable(VISION[family][0])
        settings = json.loads((folder / "config.json").read_text())
        model = tiny_vision_model(family, **{key: each for key, each in settings.items() if key != "model_type"})
        if family == "qwen3_5":
            model.config.vision_config.out_hidden_size = 256
            model = with_large_weights(type(model)(model.config))
        model.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [1] * 3}))
        return folder, type(model)

    return save


def tower_of(path):
    return {each.name: torch.tensor(each.data) for each in gguf.GGUFReader(path).tensors}


@pytest.mark.slow_where(checker="llama_cpp")
@pytest.mark.one_each
@pytest.mark.parametrize("checker", ["without_llama_cpp", "llama_cpp"])
@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_5"])
def test_a_vision_tower_goes_beside_the_language_model(command, seeing, request, family, checker):
    request.getfixturevalue(checker)
    folder, kind = seeing(family)
    model = get_peft_model(kind.from_pretrained(folder), lora_config(target_modules=["q_proj", "qkv"])).eval()
    model.save_pretrained("run")
    assert "Drop --adapter_only" in command("export --model run --output out/a.gguf --adapter_only", status=2)
    assert "--mmproj out/mmproj-a.gguf" in command("export --model run --output out/a.gguf --quant F32")
    assert sorted(left_behind()) == ["Modelfile", "a.gguf", "mmproj-a.gguf"]
    assert 'FROM "./mmproj-a.gguf"' in Path("out/Modelfile").read_text()
    torch.testing.assert_close(SavedModel("out/a.gguf").load()[0](IDS).logits, model(IDS).logits, rtol=1e-3, atol=1e-3)
    merged, written = model.merge_and_unload().state_dict(), tower_of("out/mmproj-a.gguf")
    (name,) = (key for key in merged if re.search(r"(vision|visual).*(q_proj|qkv)\.weight", key))
    torch.testing.assert_close(written[f"v.blk.0.attn_{'qkv' if 'qkv' in name else 'q'}.weight"], merged[name])


@pytest.mark.slow
@pytest.mark.usefixtures("without_llama_cpp")
def test_a_tower_travels_after_a_run_on_text_alone(command, seeing):
    folder, flags = seeing("qwen3_5")[0], "--load_in_4bit --lora_target_modules q_proj"
    command(f"train --model {folder} --data sums.jsonl --use_peft {flags} --max_steps 1 --output run")
    for model, output in (("run", "a"), (folder, "b")):
        command(f"export --model {model} --output {output}.gguf --quant F32")
    torch.testing.assert_close(tower_of("mmproj-a.gguf"), tower_of("mmproj-b.gguf"), rtol=0, atol=0)
    assert "--mmproj" in command(f"export --model {seeing('llava')[0]} --output c.gguf").partition("no pictures")[2]
