import json

import pytest
import torch
from safetensors.torch import save_file

from trainboost import AccelerationFramework
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer


def pack_slowly(fields, bits):
    """Each column as one long integer, cut into words. It shares no code with the package."""
    count = -(-len(fields) * bits // 32)
    numbers = [sum(field << bits * place for place, field in enumerate(column)) for column in fields.t().tolist()]
    data = bytearray(b"".join(number.to_bytes(4 * count, "little") for number in numbers))
    return torch.frombuffer(data, dtype=torch.int32).view(-1, count).t().contiguous()


class Checkpoint:
    """A random GPTQ checkpoint that tests may spoil before they write it, and the dense model that it stands for."""

    def __init__(self, folder, family="llama", bits=4, group_size=16, desc_act=True, layout="gptq", dense=(), **sizes):
        self.folder, self.model = folder, tiny_model(family, **sizes)
        self.settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "checkpoint_format": layout}
        self.tensors = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        for name, module in self.model.named_modules():
            if type(module).__name__ in ("Linear", "Conv1D") and not name.endswith(("lm_head", *dense)):
                self.quantize(name, bits, group_size)

    def quantize(self, name, bits, group_size, weight=None):
        """`weight` has a row for each input, and is overwritten."""
        if weight is None:
            layer = self.model.get_submodule(name)
            weight = layer.weight.data.t() if isinstance(layer, torch.nn.Linear) else layer.weight.data
        depth, width = weight.shape
        order = torch.randperm(depth) if self.settings["desc_act"] else torch.arange(depth)
        groups = order // (depth if group_size == -1 else group_size)
        levels, zeros = (torch.randint(2**bits, (rows, width)) for rows in (depth, groups.max() + 1))
        zeros[0, :3] = torch.tensor([0, 2**bits - 1, 0])
        scales = ((1 + torch.rand(zeros.shape)) * 2**-bits * depth**-0.5).half()
        weight.copy_((levels - zeros[groups]) * scales[groups].float())
        stored = (zeros - int(self.settings["checkpoint_format"] == "gptq")) % 2**bits
        parts = {"qweight": pack_slowly(levels, bits), "qzeros": pack_slowly(stored.t(), bits).t().contiguous()}
        self.tensors.pop(f"{name}.weight", None)
        self.tensors |= {f"{name}.{k}": v for k, v in {**parts, "scales": scales, "g_idx": groups.int()}.items()}

    def write(self, stem="model", shards=1, settings_in="config.json"):
        self.model.config.architectures = [type(self.model).__name__]
        self.model.config.save_pretrained(self.folder)
        tiny_tokenizer().save_pretrained(self.folder)
        path, content = self.folder / settings_in, self.settings
        if settings_in == "config.json":
            content = {**json.loads(path.read_text()), "quantization_config": {"quant_method": "gptq", **content}}
        path.write_text(json.dumps(content))
        # Round robin, so that every layer is spread over the files.
        names = [f"{stem}{f'-{number}' * (shards > 1)}.safetensors" for number in range(shards)]
        files = {key: names[place % shards] for place, key in enumerate(self.tensors)}
        for name in names:
            save_file({key: self.tensors[key] for key in files if files[key] == name}, self.folder / name)
        if shards > 1:
            index = {"metadata": {}, "weight_map": files}
            (self.folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
        return self.folder


@pytest.fixture
def checkpoint(tmp_path):
    return lambda *args, **kwargs: Checkpoint(tmp_path / "gptq", *args, **kwargs)


@pytest.fixture
def saved(tmp_path):
    """Saves a tiny dense model, and gives its folder."""

    def save(family="llama", name="dense", **overrides):
        tiny_model(family, **overrides).save_pretrained(tmp_path / name)
        tiny_tokenizer().save_pretrained(tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def section():
    return lambda name, **options: {"plugins": {"peft": {"quantization": {name: options}}}}


@pytest.fixture
def load(section):
    def load_through(name, folder, arguments=(), **options):
        framework = AccelerationFramework(section(name, **options))
        return framework.model_loader(str(folder), **{"dtype": torch.float32, **dict(arguments)})

    return load_through


@pytest.fixture(params=["gptq", "nf4"])
def quantized(request, checkpoint, saved, section):
    """A folder of each kind, and the configuration that loads it."""
    if request.param == "gptq":
        return checkpoint().write(), section("auto_gptq")
    return saved(), section("bitsandbytes", double_quant=True)


@pytest.fixture
def logits():
    def run(model, length=24):
        with torch.no_grad():
            return model.eval()(input_ids=torch.arange(3, 3 + length)[None]).logits.float()

    return run
