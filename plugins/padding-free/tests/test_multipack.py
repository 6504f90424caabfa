import json
import random
import subprocess
import sys

import pytest
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from trainboost import AccelerationFramework, ConfigurationError
from trainboost_kit.testing.models import random_examples, tiny_model, tiny_tokenizer
from trainboost_padding_free.multipack import MultipackSampler


@pytest.mark.parametrize("seed", range(20))
def test_every_example_once_within_budget_and_balanced(seed):
    draw = random.Random(seed)
    lengths = [min(512, 1 + int(draw.lognormvariate(4, 1))) for _ in range(draw.randint(200, 900))]
    ranks, budget = draw.choice([1, 2, 3, 8]), draw.choice([1024, 2000, 4096])

    def batches(epoch, seed=seed):
        sampler = MultipackSampler(lengths, budget, ranks, seed, lambda: epoch)
        found = list(sampler)
        assert len(found) == len(sampler)
        return found

    first, second = batches(0), batches(1)
    assert first == batches(0) != batches(0, seed + 1)
    assert {frozenset(batch) for batch in first} != {frozenset(batch) for batch in second}
    assert len(first) == len(second) <= 1.05 * sum(lengths) / budget + ranks
    assert len(first) % ranks == 0
    for epoch in (first, second):
        assert sorted(index for batch in epoch for index in batch) == list(range(len(lengths)))
        sizes = [sum(lengths[index] for index in batch) for batch in epoch]
        assert 0 < min(sizes) <= max(sizes) <= budget
        assert sum(max(sizes[start : start + ranks]) for start in range(0, len(sizes), ranks)) * ranks < 1.03 * sum(
            sizes
        )


@pytest.mark.parametrize(
    ("lengths", "message"), [([5, 11], "an example has 11"), ([5], "fewer ranks"), ([9] * 3, "Raise max_tokens")]
)
def test_what_cannot_be_dealt_is_refused(lengths, message):
    with pytest.raises(ConfigurationError, match=message):
        MultipackSampler(lengths, 10, 2, 0, lambda: 0)


@pytest.mark.parametrize("host", ["callbacks only", "nothing", "no padding_free"])
def test_it_never_silently_does_nothing(config, tmp_path, host):
    sections = config["plugins"]["training"] if host != "no padding_free" else {}
    framework = AccelerationFramework({"plugins": {"training": {**sections, "dataloader": {"multipack": {}}}}})
    args = SFTConfig(tmp_path, use_cpu=True, bf16=False)
    model, _ = framework.augmentation(tiny_model(), args if sections else None)  # with them, it is refused here
    callbacks = framework.callbacks() if host == "callbacks only" else []
    data = Dataset.from_list(random_examples())
    trainer = SFTTrainer(model, args, train_dataset=data, processing_class=tiny_tokenizer(), callbacks=callbacks)
    with pytest.raises(ConfigurationError, match="padding_free" if host == "no padding_free" else "prepare"):
        framework.prepare(trainer) if host == "no padding_free" else trainer.train()


RUN = """
import json, os
from datasets import Dataset
from trl import SFTConfig, SFTTrainer
from trainboost import AccelerationFramework
from trainboost_kit.testing.models import random_examples, tiny_model, tiny_tokenizer
import torch.distributed as dist

# Through a file, because the usual store would listen on every interface.
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=int(os.environ["RANK"]), world_size=2)

def train(resume):
    sections = {"attention": {"padding_free": {}}, "dataloader": {"multipack": {"max_tokens": 70}}}
    framework = AccelerationFramework({"plugins": {"training": sections}})
    args = SFTConfig("run", use_cpu=True, bf16=False, num_train_epochs=3, save_steps=1, report_to="none")
    model, _ = framework.augmentation(tiny_model(), args)
    rows = [{**row, "input_ids": [2 + n, *row["input_ids"][1:]]} for n, row in enumerate(random_examples(41))]
    trainer = SFTTrainer(model, args, train_dataset=Dataset.from_list(rows), processing_class=tiny_tokenizer())
    framework.prepare(trainer)
    seen = []
    model.register_forward_pre_hook(lambda m, a, k: seen.append((k["input_ids"][:, 0] - 2).tolist()), with_kwargs=True)
    trainer.train(resume)
    trainer.accelerator.wait_for_everyone()
    return seen

whole = train(None)
step = len(whole) // 3 + 1
resumed = train(f"run/checkpoint-{step}")
with open(f"{os.environ['RANK']}.json", "w") as file:
    json.dump([whole, step, resumed], file)
"""


@pytest.mark.slow
def test_two_ranks_see_every_example_once_and_resume_mid_epoch(tmp_path, monkeypatch):
    settings = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    settings |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": 1}
    ranks = []
    try:
        for rank in range(2):
            for name, value in {**settings, "RANK": rank, "LOCAL_RANK": rank}.items():
                monkeypatch.setenv(name, str(value))
            ranks.append(subprocess.Popen([sys.executable, "-c", RUN], cwd=tmp_path))
        assert [process.wait(timeout=240) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    steps = len(results[0][0]) // 3
    epochs = [
        [row for whole, _, _ in results for batch in whole[e * steps :][:steps] for row in batch] for e in range(3)
    ]
    assert all(sorted(epoch) == list(range(41)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    assert all(resumed == whole[step:] for whole, step, resumed in results)
