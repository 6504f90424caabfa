"""A reward gets a completion as it was meant to."""

import pytest
from datasets import Dataset
from tokenizers import processors
from trl import RewardConfig, RewardTrainer, rewards

from trainboost_cli.methods.reward_functions import digest_files, load, with_reasoning
from trainboost_cli.methods.reward_tokens import RewardTokenizer
from trainboost_kit.compat.trl import prepare_rows
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer


def test_a_reward_model_gets_the_tokens_that_its_trainer_gave_it():
    tokenizer, model = tiny_tokenizer(), tiny_model(max_position_embeddings=16)
    model.config.name_or_path = "."
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<unk> $A", None, [("<unk>", 2)])
    pair = Dataset.from_list([{"prompt": "1 + 1 =", "chosen": " 2", "rejected": " 3"}])
    trained = prepare_rows(RewardTrainer, pair, tokenizer, RewardConfig(use_cpu=True, bf16=False))[0]["chosen_ids"]
    texts = ["1 + 1 = 2", 30 * "x" + "1 + 1 = 2"]
    scored, cut = RewardTokenizer(tokenizer, model, is_plain=True)(text=texts, add_special_tokens=False)["input_ids"]
    assert (scored, scored[0], scored[-1]) == (trained, 2, tokenizer.eos_token_id)
    assert (len(cut), cut[-10:]) == (16, trained[1:])


def test_a_rewards_files_are_found_wherever_python_finds_them(tmp_path, monkeypatch):
    def digest(**files):
        for name, text in files.items():
            (tmp_path / "judges" / f"{name}.py").write_text(text)
        return digest_files(["judges.first.f"])

    for folder in ("judges", "json"):  # neither is a package, and one has a library's name
        (tmp_path / folder).mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "judges/first.py").write_text("import json\ndef f():\n    from .second import K\n")
    load("judges.first.f")
    before = digest(second="K = 7", unused="K = 1")
    assert digest(second="K = 7  # seven", unused="K = 2") == before != digest(second="K = 8")


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_the_reward_for_thinking_counts_a_tag_that_the_template_wrote(opening):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    tokenizer.chat_template += opening
    reward = with_reasoning(rewards.think_format_reward, tokenizer, None)
    ids = tokenizer(["so</think>4", "<think>so</think>4", "4"])["input_ids"]
    scores = reward(prompts=3 * [[{"role": "user", "content": "2 + 2?"}]], completions=None, completion_ids=ids)
    assert scores == ([1, 0, 0] if opening else [0, 1, 0])
