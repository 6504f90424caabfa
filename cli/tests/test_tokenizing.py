"""Rows that are tokenised in batches get the stock trainers' tokens, from fewer calls."""

import json
import random

import pytest
from datasets import Dataset, Features
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast
from trl import DPOTrainer, KTOTrainer, RewardTrainer, SFTTrainer

from trainboost_cli.job.features import ExactJson
from trainboost_cli.methods import load_method, tokenizing
from trainboost_kit.compat.trl import prepare_rows, prepare_sft_rows

TEMPLATE = (
    "{{ tools | tojson if tools }}{{ greeting }}{% for each in messages %} <turn>{{ each.role }}\n"
    "{% if each.role == 'assistant' %}{% generation %}{{ each.content }}<end>{% endgeneration %}"
    "{% else %}{{ each.content }}<end>{% endif %}{% endfor %}{{ ' <turn>assistant\n' if add_generation_prompt }}"
)
WORDS = ["a", "ab", " ", "  ", "\n", "é", "x<turn>", "<turn>", "<turn>b", "<end>", "<", "<tu", "rn>"]
MARKS = {
    "plain": [AddedToken("<turn>", special=True)],
    "rstrip": [AddedToken("<turn>", special=True, rstrip=True)],
    "lstrip": [AddedToken("<turn>", special=True, lstrip=True)],
    "single_word": [AddedToken("<turn>", special=True, single_word=True)],
    "inside_another": [AddedToken("<turn>", special=True), AddedToken("x<turn>", special=True)],
    "start_of_another": [AddedToken("<turn>", special=True), AddedToken("<turn>b", special=True, lstrip=True)],
}


def make_tokenizer(marks="plain", **options):
    """Only the first word of a whole text gains a space, and a start token is added, so a wrong cut shows."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    texts = [*WORDS, "user assistant", "ab a ab"]
    backend.train_from_iterator(texts, trainers.BpeTrainer(special_tokens=["<unk>", "<s>"], show_progress=False))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens([*MARKS[marks], AddedToken("<end>", special=True)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE, **options)


def make_rows(columns, is_chat=True, count=40):
    rng = random.Random(0)

    def cell(name):
        text = "".join(rng.choices(WORDS, k=rng.randrange(1, 8)))
        turn = [{"role": "user" if name == "prompt" else "assistant", "content": text}]
        return cell("prompt") + turn if name == "messages" else turn if is_chat else text

    rows = [{name: cell(name) for name in columns} for _ in range(count)]
    for at, row in enumerate(rows if is_chat else ()):
        row["tools"] = json.dumps([{"name": "ab"}] if at % 7 == 0 else [])
        row["chat_template_kwargs"] = {"greeting": "ab" if at == 3 else "a"}
    return Dataset.from_list(rows)


def compare(name, rows, tokenizer, **flags):
    method = load_method(name)
    args = method.config_class(use_cpu=True, bf16=False, max_length=None, **flags)
    if name == "sft":
        template, completion_only = method.template(tokenizer, args), "completion" in rows.column_names
        stock = prepare_sft_rows(SFTTrainer, rows, tokenizer, args, template, completion_only)
    else:
        trainer = {"dpo": DPOTrainer, "kto": KTOTrainer, "reward": RewardTrainer}[name]
        stock = prepare_rows(trainer, rows, tokenizer, args)
    ours = method.tokenize(rows, tokenizer, args)
    assert (type(ours), ours.format, ours.column_names) == (Dataset, stock.format, stock.column_names)
    made = [name for name in stock.column_names if name not in rows.column_names]
    assert ours.select_columns(made).to_dict() == stock.select_columns(made).to_dict()


@pytest.fixture
def together(monkeypatch):
    """How many texts each batch tokenised at once. With no check against stock, a wrong one would be hidden."""
    counts, stock = [], tokenizing._together

    def spy(processor, inputs, options):
        counts.append(len(found := stock(processor, inputs, options)))
        for given, each in zip(inputs, found, strict=False):
            is_text = isinstance(given, str)
            expected = processor(given) if is_text else processor.apply_chat_template(given, **options)
            assert each["input_ids"] == expected["input_ids"]
        return found

    monkeypatch.setattr(tokenizing, "_together", spy)
    monkeypatch.setattr(tokenizing, "BATCH_ROWS", 25)
    monkeypatch.setattr(tokenizing, "_BATCH_CHARACTERS", 200)
    return counts


@pytest.mark.parametrize("is_chat", [True, False], ids=["chat", "text"])
@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("sft", "prompt completion"),
        ("dpo", "prompt chosen rejected"),
        ("kto", "prompt chosen rejected"),
        ("reward", "prompt chosen rejected"),
    ],
)
def test_each_method_gets_the_stock_trainers_tokens(together, name, columns, is_chat):
    compare(name, make_rows(columns.split(), is_chat), make_tokenizer())
    assert sum(together) >= 70


def as_read(rows):
    """With JSON columns, as the commands store conversations."""
    columns = {name: [*map(ExactJson().encode_example, rows[name])] for name in rows.column_names}
    return Dataset.from_dict(columns, Features(dict.fromkeys(columns, ExactJson())))


@pytest.mark.parametrize("is_chat", [True, False], ids=["chat", "text"])
def test_the_trainers_later_steps_see_stock_rows(together, is_chat):
    rows = make_rows(["prompt", "completion"], is_chat)
    rows = (as_read(rows) if is_chat else rows).train_test_split(3, seed=0)["train"]
    args = load_method("sft").config_class(use_cpu=True, bf16=False, max_length=24 if is_chat else 6)
    stock, ours = (
        prepare_sft_rows(SFTTrainer, each, make_tokenizer(), args, None, True)
        for each in (rows, tokenizing.in_batches(rows))
    )
    assert list(ours) == list(stock)
    assert 0 < len(ours) < len(rows)
    assert sum(together) >= 60


def test_a_prompt_that_is_part_of_both_answers_is_found_first(together):
    rows = make_rows(["prompt", "chosen", "rejected"])
    rows = rows.map(lambda row: {side: row["prompt"] + row[side] for side in ("chosen", "rejected")})
    rows = rows.filter(lambda row: row["chosen"] != row["rejected"]).remove_columns("prompt")
    compare("dpo", rows, make_tokenizer())
    assert sum(together) >= 90


def test_a_streams_prompts_are_counted_as_a_data_sets(together):
    rows = as_read(
        Dataset.from_list([{"prompt": each, "columns": {"a": 1}} for each in make_rows(["prompt"])["prompt"]])
    )
    method, tokenizer = load_method("grpo"), make_tokenizer()
    args = method.config_class(use_cpu=True, bf16=False, chat_template_kwargs={"greeting": "ab"})
    chat = {"add_generation_prompt": True, "greeting": "ab"}
    expected = [(tokenizer.apply_chat_template(each, **chat)["input_ids"], {"a": 1}) for each in rows["prompt"]]
    for each in (rows, rows.to_iterable_dataset()):
        assert [(row.prompt, row.extra) for row in method.token_rows(each, tokenizer, args)] == expected
    assert sum(together) == 80


@pytest.mark.parametrize("marks", MARKS)
def test_texts_are_cut_only_where_the_tokenizer_cuts_them(together, marks):
    compare("dpo", make_rows(["prompt", "chosen", "rejected"]), make_tokenizer(marks))
    assert sum(together) >= 100


def test_special_tokens_that_are_split_are_no_place_to_cut(together):
    compare("sft", make_rows(["messages"]), make_tokenizer(split_special_tokens=True))
    assert sum(together) >= 30


def test_assistant_masks_are_kept(together):
    compare("sft", make_rows(["messages"]), make_tokenizer(), assistant_only_loss=True)
    assert sum(together) >= 30


def test_options_and_tokenizers_that_encode_in_their_own_way_stay_stock(together):
    class Own(PreTrainedTokenizerFast):
        def __call__(self, text, **options):
            return super().__call__(text.replace("é", "a"), **options)

    rows, (own := make_tokenizer()).__class__ = make_rows(["messages"]), Own
    compare("sft", rows, own)
    compare(
        "sft", rows.map(lambda _: {"chat_template_kwargs": {"truncation": True, "max_length": 12}}), make_tokenizer()
    )
    assert together
    assert not any(together)


def test_a_batch_that_differs_from_stock_is_not_used(monkeypatch):
    monkeypatch.setattr(tokenizing, "_together", lambda _, inputs, options: [{"input_ids": [0]}] * len(inputs))
    compare("dpo", make_rows(["prompt", "chosen", "rejected"]), make_tokenizer())


def test_the_cache_tells_tokenizers_and_settings_apart():
    rows, changed = make_rows(["prompt"]), make_tokenizer()
    changed.chat_template += " "
    keys = [tokenizing.cache_key(rows, len, each) for each in (make_tokenizer(), make_tokenizer("rstrip"), changed)]
    assert len({*keys, tokenizing.cache_key(rows, len, make_tokenizer(), limit=1)}) == 4
    assert tokenizing.cache_key(rows, len, make_tokenizer()) == keys[0]


def test_a_run_tokenises_its_rows_once_and_a_prompt_once_for_both_answers(cli, model, tmp_path, monkeypatch):
    asked, stock = [], tokenizing._encode
    monkeypatch.setattr(tokenizing, "_encode", lambda *args, **more: asked.append(stock(*args, **more)) or asked[-1])
    rows = [{"prompt": f"{tmp_path.name} {n}?", "chosen": f"{n}", "rejected": f"{-n - 1}"} for n in range(8)]
    rows = [
        {key: [{"role": "user" if key == "prompt" else "assistant", "content": row[key]}] for key in row}
        for row in rows
    ]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    status, _, error = cli("dpo", "--model", model, "--data", "pairs.jsonl", "--max_steps", 1, "--output", "run")
    assert status == 0, error
    assert [sum(f"{tmp_path.name} 3?" in text for text in each) for each in asked] == [1, 1]
