"""Training on GGUF files. The truth is transformers' own reading of the same file."""

import json
import random
import shutil
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch
from op_cases.peft import random_blocks
from transformers import AutoModelForCausalLM, AutoTokenizer, GgufConfig, TrainingArguments

from trainboost import AccelerationFramework, TrainboostError
from trainboost_devtools.jobs import TinyJob, assert_like_one_process
from trainboost_devtools.methods import METHODS
from trainboost_fused_ops.ops.divergence import linear_divergence
from trainboost_fused_ops.ops.sweep import Head
from trainboost_kit.kernels import cpu, int16
from trainboost_kit.models.files import read_config, read_tokenizer
from trainboost_kit.testing.cases import Maker
from trainboost_kit.testing.models import lora_config
from trainboost_peft import native
from trainboost_peft.gguf.opening import open_file
from trainboost_peft.gguf.vocabulary import SAMPLE, keys_of, tokenizer_of
from trainboost_peft.patches.blocks import BlockLinear

LOADER = {"peft": {"quantization": {"prequantized": {}}}}
KERNELS = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}
MIXED = ("Q6_K", "Q4_K", "Q5_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
IDS = torch.arange(7, 47)[None]

pytestmark = pytest.mark.usefixtures("without_llama_cpp")


def rewrite(source, target, kinds=MIXED, keys=(), drop=(), **options):
    """With random blocks of each kind in turn for its matrices."""
    reader, keys = gguf.GGUFReader(source), dict(keys)
    writer = gguf.GGUFWriter(
        target, keys.pop("general.architecture", reader.fields["general.architecture"].contents()), **options
    )
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in drop:
            value = keys.get(key, field.contents())
            writer.add_key_value(key, value, *[gguf.GGUFValueType.ARRAY] if isinstance(value, list) else field.types)
    torch.manual_seed(0)
    for index, tensor in enumerate(each for each in reader.tensors if each.name not in drop):
        kind, data = gguf.GGMLQuantizationType[kinds[index % len(kinds)]], tensor.data
        if data.ndim == 1 or "conv1d" in tensor.name:
            writer.add_tensor(tensor.name, data)
        elif kind.name in MIXED:
            blocks = random_blocks(Maker(torch.float32), *data.shape, kind.name).tensors[0]
            writer.add_tensor(tensor.name, blocks.numpy(), raw_dtype=kind)
        else:
            writer.add_tensor(tensor.name, gguf.quantize(data, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(target).resolve()


@pytest.fixture
def wide(command, exportable):
    def export(family="qwen2", **overrides):
        command(f"export --model {exportable(family, **overrides)} --output wide.gguf --quant F32")
        return "wide.gguf"

    return export


def load(path, **arguments):
    return AccelerationFramework({"plugins": LOADER}).model_loader(str(path), dtype=torch.float32, **arguments)


def test_a_model_and_its_tokenizer_come_back_from_a_file(wide, exported_type):
    path, folder = wide(exported_type), f"{exported_type}-dense"
    ours, stock = load(path), AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(ours(IDS).logits, stock(IDS).logits, rtol=1e-3, atol=1e-3)
    assert ours.generation_config.eos_token_id[:2] == [4, 2]
    read, own = read_tokenizer(path), AutoTokenizer.from_pretrained(folder)
    assert (read(SAMPLE).input_ids, read.chat_template) == (own(SAMPLE).input_ids, own.chat_template)
    assert read.decode(read(SAMPLE).input_ids, skip_special_tokens=True) == SAMPLE


@pytest.mark.one_each
@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "qwen3_5_text", "gemma3_text"])
def test_mixed_blocks_stay_packed_and_decode_as_transformers_does(wide, family):
    kinds = [
        each for each in MIXED if family != "qwen3_5_text" or each not in ("Q5_0", "Q5_1")
    ]  # as transformers reads
    model = load(path := rewrite(wide(family), "mixed.gguf", kinds))
    assert sum(each.nbytes for each in model.parameters()) <= 1.15 * path.stat().st_size
    packed = model(IDS).logits
    options = {"gguf_file": path.name, "dtype": torch.float32, "quantization_config": GgufConfig(dequantize=True)}
    stock = AutoModelForCausalLM.from_pretrained(path.parent, **options)
    torch.testing.assert_close(model.dequantize(torch.float32).state_dict(), stock.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(packed, model(IDS).logits, rtol=1e-3, atol=1e-3)


@pytest.mark.slow_where(ranks=2)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text"])
@pytest.mark.one_each
def test_updates_equal_dense_lora(wide, tmp_path, family, ranks):
    plugins = {**LOADER, "training": KERNELS | ({"distributed": {"fsdp": {}}} if ranks > 1 else {})}
    job = TinyJob(rewrite(wide(family), "mixed.gguf"), tmp_path / "ours", plugins, lora_config)
    calls = assert_like_one_process(job, ranks)[0].calls()
    assert all(calls[name] for name in ("quantized_linear", "lora", "lm_head", "unpadding"))


@pytest.mark.skipif(not int16.is_available(), reason="this CPU has no int16 kernel")
def test_a_bfloat16_step_decodes_only_the_rows_that_it_embeds(wide, monkeypatch):
    path, gradients = str(rewrite(wide(), "mixed.gguf")), {}
    decoded, call = [], native.LIBRARY.call

    def spy(name, out, *args):
        decoded.extend([len(out)] if name.endswith("dequantize") else [])
        return call(name, out, *args)

    for method in ("float32", "int16"):
        framework = AccelerationFramework({"plugins": {**LOADER, "training": KERNELS}})
        torch.manual_seed(0)
        model = framework.model_loader(path, dtype=torch.bfloat16)
        model, _ = framework.augmentation(model, TrainingArguments("run", use_cpu=True), (lora_config(),))
        with cpu.use_method(method), monkeypatch.context() as patch:
            patch.setattr(native.LIBRARY, "call", spy)
            for _ in range(2):  # the first makes the checks
                decoded.clear()
                model.train()(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
        gradients[method] = torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])
    assert decoded == [IDS.numel()]
    assert (gradients["int16"] - gradients["float32"]).norm() < 0.05 * gradients["float32"].norm()


@pytest.mark.skipif(not int16.is_available(), reason="this CPU has no int16 kernel")
@pytest.mark.parametrize("rows", [5, 40])
def test_distillation_multiplies_packed_heads_as_they_are_stored(rows, monkeypatch):
    weights = [random_blocks(Maker(torch.float32), 300, 64, "Q8_0") for _ in range(2)]
    layers = [BlockLinear(torch.nn.Linear(64, 300, False), torch.bfloat16, "Q8_0", each.qweight) for each in weights]
    x, teacher_x = torch.randn(2, rows, 64).bfloat16()
    exact_x, dense = x.float().requires_grad_(), [Head(each.dequantize(torch.float32)) for each in weights]
    wanted, _ = linear_divergence(exact_x, dense[0], teacher_x.float(), dense[1], 0.5)
    monkeypatch.setattr(type(weights[0]), "dequantize", None)
    with cpu.use_method("int16"):
        found, _ = linear_divergence(x.requires_grad_(), Head(layers[0].weight), teacher_x, Head(layers[1].weight), 0.5)
        (found.sum() + wanted.sum()).backward()
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=0)
    assert (x.grad - exact_x.grad).norm() < 0.01 * exact_x.grad.norm()


@pytest.mark.slow
@pytest.mark.pretend_gpu(triton="stub")
@pytest.mark.usefixtures("stubs_allowed")
def test_on_a_gpu_a_file_trains_and_answers(command, wide):
    rewrite(wide(), "mixed.gguf")
    printed = command("train --model mixed.gguf --data sums.jsonl --use_peft --max_steps 1 --output run")
    assert printed.backends["quantized_linear"] == "triton", printed
    command("generate --model run --prompt hi --max_new_tokens 2")


@pytest.mark.parametrize("family", [pytest.param("qwen2", marks=pytest.mark.slow), "gemma3_text"])
def test_a_run_in_bfloat16_merges(command, wide, family):
    """The merge is checked in float32, which packed embeddings and Gemma's scale for them must follow."""
    rewrite(wide(family, hidden_size=512), "mixed.gguf")
    command("train --model mixed.gguf --data sums.jsonl --use_peft --dtype bfloat16 --max_steps 1 --output run")
    command("merge --model run --output merged")


def test_the_commands_take_a_file_and_it_lends_its_keys(command, wide):
    rewrite(wide(), "mixed.gguf", keys={"tokenizer.ggml.pre": "megrez"})
    job = "--model mixed.gguf --data sums.jsonl --use_peft"
    assert "> quantised" in command(f"plan {job}")
    command(f"verify {job}")
    command(f"train {job} --max_steps 2 --learning_rate 0.01 --output run --add_tokens <plan> --overwrite")
    command("merge --model run --output merged")
    assert "effect is off by" in command("export --model run --output out/tuned.gguf --quant F32")
    assert gguf.GGUFReader("out/tuned.gguf").fields["tokenizer.ggml.pre"].contents() == "megrez"
    assert len(read_tokenizer("out/tuned.gguf").tokenize("<plan>")) == 1
    answers = {
        command(f"generate --model {name} --prompt 3+3? --max_new_tokens 6").partition("\n")[0]
        for name in ("run", "merged", "out/tuned.gguf")
    }
    assert len(answers) == 1
    for flags, message in {"--accel none": "Drop --accel none", "--load_in_4bit": "no other quantisation"}.items():
        assert message in command(f"train {job} --output other {flags}", status=2)
    assert "Add --use_peft" in command("train --model mixed.gguf --data sums.jsonl --output other", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("method", [*METHODS, "classify"])
def test_every_method_takes_a_file(command, wide, method):
    rewrite(wide(), "mixed.gguf")
    rows = {"kto": "prompt,completion,label", "classify": "text,note,label"}.get(method, "prompt,chosen,rejected")
    Path("rows.csv").write_text(rows + "".join(f"\nTwice {n}?,{2 * n},{n % 2}" for n in range(1, 9)))
    Path("pay.py").write_text("def pay(completion_ids, **rest):\n    return [sum(each) % 5 for each in completion_ids]")
    online = "--data sums.jsonl --max_completion_length 4"
    flags = dict.fromkeys(("grpo", "rloo"), f"{online} --reward_funcs pay.py:pay --num_generations 4")
    flags["distillation"] = f"{online} --teacher_model_name_or_path wide.gguf"
    job = f"--model mixed.gguf --use_peft --per_device_train_batch_size 4 {flags.get(method, '--data rows.csv')}"
    command(f"verify --method {method} {job}")
    assert "quantized_linear" in command(f"{method} {job} --max_steps 1 --output run")


def test_split_files_a_name_with_no_suffix_and_other_types(wide):
    whole = load(rewrite(source := wide(), "whole.gguf"))(IDS).logits
    rewrite(source, "part.gguf", split_max_tensors=10)
    first, second, *_ = sorted(Path().glob("part-*"))
    for name in (first, second, Path("whole.gguf").rename("sha256-0123")):
        assert torch.equal(load(name)(IDS).logits, whole)
    assert torch.equal(load(".", gguf_file=first.name)(IDS).logits, whole)
    Path("cache").mkdir()
    for part in Path().glob("part-*"):  # as the hub's cache has them
        Path("cache", part).symlink_to(Path(shutil.copy(part, f"blob{part.stem[7:11]}")).resolve())
    assert torch.equal(load(load(Path("cache", first)).name_or_path)(IDS).logits, whole)
    second.unlink()
    with pytest.raises(TrainboostError, match=f"{second} is missing"):
        load(first)
    with pytest.raises(TrainboostError, match="is one of 3 parts"):
        load(first.rename("renamed.gguf"))
    with pytest.warns(UserWarning, match=r"decoded as they load.* in TQ2_0"):
        model = load(rewrite(source, "ternary.gguf", kinds=["TQ2_0"]))
    (stored,) = (each for each in gguf.GGUFReader("ternary.gguf").tensors if each.name == "blk.1.ffn_up.weight")
    wanted = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    assert torch.equal(model.model.layers[1].mlp.up_proj.weight.clone(), wanted)


def test_a_file_on_the_hub(wide, monkeypatch):
    rewrite(wide(), "part.gguf", split_max_tensors=20)

    def find_file(repository, file, **hub):
        assert (repository, hub.get("revision")) == ("owner/repo", "v2")
        return found if Path(found := file.removeprefix("Q4/")).exists() else None

    monkeypatch.setattr("trainboost_kit.compat.transformers.find_file", find_file)
    name = "owner/repo/Q4/part-00001-of-00002.gguf"
    assert load(name, revision="v2").name_or_path == name
    with pytest.raises(TrainboostError, match=r"owner/repo has no other\.gguf"):
        load("owner/repo/other.gguf", revision="v2")


def test_a_faulty_file_is_refused_by_name(command, wide):
    data = Path(source := wide()).read_bytes()
    huge, tokens = struct.pack("<Q", 1 << 60), data.index(b"tokenizer.ggml.tokens") + 29
    faults = {
        b"": "not a GGUF file",
        b"<html>Not found": "not a GGUF file",
        data[:20]: "truncated",
        data[:3000]: "truncated",
        data[:-100]: "its tensors need",
        data[:4] + b"\0\0\0\3" + data[8:]: "little-endian",
        **{data[:at] + huge + data[at + 8 :]: "truncated or damaged" for at in (8, 16, 24, tokens, tokens + 8)},
    }
    for content, message in faults.items():
        Path("bad.gguf").write_bytes(content)
        assert all(each in command("generate --model bad.gguf --prompt a", status=2) for each in ("bad.gguf", message))
    for index, (change, message) in enumerate([
        ({"keys": {"general.architecture": "bert"}}, "holds a bert model"),
        ({"keys": {"qwen2.block_count": 4 * 10**9}}, "more layers than tensors"),
        ({"keys": {"qwen2.block_count": 1}}, "no place for its blk.1"),
        ({"keys": {"qwen2.embedding_length": 2**31}}, "its settings call for"),
        ({"keys": {"tokenizer.ggml.pre": "novel"}}, "unknown kind gpt2, novel"),
        ({"keys": {"tokenizer.ggml.eos_token_id": 9999}}, "outside its vocabulary"),
        ({"drop": ["qwen2.rope.freq_base"]}, "Ollama's own files"),
        ({"drop": ["blk.1.ffn_up.weight"]}, "lacks 'blk.1.ffn_up.weight'"),
        ({"keys": {"tokenizer.chat_template": "{{ messages.__class__.__base__.__subclasses__() }}"}}, "unsafe"),
    ]):  # fmt: skip
        rewrite(source, f"{index}.gguf", **change)
        assert message in command(f"train --model {index}.gguf --data sums.jsonl --use_peft", status=2)
    assert "such as" in command("generate --model . --prompt a", status=2)
    assert "doesn't exist" in command("generate --model none.gguf --prompt a", status=2)


def test_tensors_that_overlap_or_never_arrived_are_refused(wide):
    data = rewrite(wide(), "mixed.gguf").read_bytes()
    tensors = {each.name: each for each in gguf.GGUFReader("mixed.gguf").tensors}
    up, gate, down, query = (tensors[f"blk.0.{part}.weight"] for part in ("ffn_up", "ffn_gate", "ffn_down", "attn_q"))
    embedding, bias = tensors["token_embd.weight"], tensors["blk.0.attn_q.bias"]

    def changed(at, new):
        return data[:at] + new + data[at + len(new) :]

    def moved(like, by=0):
        at = up.field.offset + sum(part.nbytes for part in up.field.parts[:5])
        return changed(at, struct.pack("<Q", int(like.field.parts[5][0]) + by))

    def zeroed(tensor, share=1):
        size = tensor.n_bytes // share
        return changed(tensor.data_offset + tensor.n_bytes - size, bytes(size))

    def read(content):
        Path(name := f"{hash(content)}.gguf").write_bytes(content)
        return read_config(name)

    for content, message in {
        moved(gate): "overlap",
        moved(up, 32): "overlap",
        moved(up, 2): "multiple of 32",
        data.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"): "blk.0.ffn_up.weight twice",
        data.replace(b"ggml.bos_token_id", b"ggml.eos_token_id"): "eos_token_id twice",
        data[: len(data) * 2 // 3].ljust(len(data), b"\0"): "unfinished download",
        data[:-600] + bytes(600): "unfinished download",
        changed(query.data_offset + 100, bytes(query.n_bytes)): "unfinished download",
        zeroed(down, 2): "unfinished download",
    }.items():
        with pytest.raises(TrainboostError, match=message):
            read(content)
    for content in (zeroed(bias), zeroed(down), zeroed(embedding, 4), zeroed(up, 8), data + bytes(64)):
        assert read(content).model_type == "qwen2"


def test_a_file_that_ends_in_its_head_may_end_in_whole_rows_of_zeros(wide):
    data, row = Path(wide("mistral")).read_bytes(), 256 * 4
    assert gguf.GGUFReader("wide.gguf").tensors[-1].name == "output.weight"
    for name, size in (("padded.gguf", 9 * row), ("cut.gguf", 9 * row + 400)):
        Path(name).write_bytes(data[:-size] + bytes(size))
    assert read_config("padded.gguf").model_type == "llama"
    with pytest.raises(TrainboostError, match=r"zeros in place of the end of output\.weight"):
        read_config("cut.gguf")


def test_a_setting_may_be_a_list_if_all_layers_agree(command, wide):
    wanted = load(rewrite(source := wide("granite"), "plain.gguf"))
    heads, key = wanted.config.num_key_value_heads, "granite.attention.head_count_kv"
    lists = {key: [heads] * 2, "granite.feed_forward_length": [256] * 2}
    assert torch.equal(load(rewrite(source, "lists.gguf", keys=lists))(IDS).logits, wanted(IDS).logits)
    command("export --model lists.gguf --output again.gguf --quant F32")
    written = gguf.GGUFReader("again.gguf").fields[key]
    assert (written.contents(), written.types) == (heads, [gguf.GGUFValueType.UINT32])  # llama.cpp takes no other
    for index, values in enumerate(([heads, 0], [heads])):
        with pytest.raises(TrainboostError, match=f"{key} of .* is not the same for every layer"):
            load(rewrite(source, f"{index}.gguf", keys={key: values}))


@pytest.mark.one_each
@pytest.mark.parametrize("stated", [{}, {"tokenizer.ggml.pre": "default"}])
def test_text_is_split_as_ollama_splits_it_if_the_file_doesnt_say(wide, stated):
    file = open_file(wide("llama"))
    file = replace(file, metadata={key: each for key, each in file.metadata.items() if key[-4:] != ".pre"} | stated)

    def pieces():
        found = tokenizer_of(file).backend_tokenizer.pre_tokenizer.pre_tokenize_str("It's (x) 1234567+8")
        return "|".join(piece for piece, _ in found).replace("Ġ", " ")

    assert pieces() == "It|'|s| |(|x|)| |123|456|7|+|8"
    tokens, types = (file.metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    more = [*(f"[{index}]" for index in range(len(tokens), 128009)), "<|eot_id|>"]
    file.metadata |= {"tokenizer.ggml.tokens": tokens + more, "tokenizer.ggml.token_type": types + [1] * len(more)}
    assert pieces() == "It|'s| (|x|)| |123|456|7|+|8"
    assert keys_of(tokenizer_of(file), 128010, [], True, file.metadata)["tokenizer.ggml.pre"] == "llama-bpe"


@pytest.mark.slow
def test_llama_cpp_gives_the_same_tokens_if_the_file_doesnt_say(wide, llama_cpp):
    path = rewrite(wide("llama"), "unsaid.gguf", drop=["tokenizer.ggml.pre"])
    argv = [llama_cpp / "llama-tokenize", "-m", path, "--ids", "--no-escape", "--stdin"]
    found = subprocess.run(argv, input=SAMPLE, capture_output=True, text=True, timeout=60).stdout
    assert json.loads(found) == read_tokenizer(str(path))(SAMPLE).input_ids


def test_a_damaged_header_gives_only_our_errors(wide):
    data, draw = bytearray(rewrite(wide(), "mixed.gguf").read_bytes()), random.Random(0)
    table, refused = data.index(b"token_embd.weight"), 0
    for index in range(60):
        spoiled = data.copy()
        spoiled[draw.choice([draw.randrange(900), table + draw.randrange(1500)])] = draw.randrange(256)
        Path(f"{index}.gguf").write_bytes(spoiled)
        try:
            read_config(f"{index}.gguf")
        except TrainboostError:
            refused += 1
    assert refused > 30
