"""Each answer is trained on the context that it is served with. The expected rows come from `apply_chat_template`."""

import json
import random
import re
from functools import cache
from itertools import count
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import make_job, read_values
from trainboost_cli.job.flags import job_parser
from trainboost_cli.job.loading import gather_inputs
from trainboost_cli.job.template_files import published_templates
from trainboost_cli.job.turn_trees import TurnTrees
from trainboost_cli.methods.trees import Branch, fold, unfold
from trainboost_cli.report.summary import summarize
from trainboost_cli.run.building import build_trainer
from trainboost_cli.run.meter import Meter
from trainboost_cli.run.session import read_inputs
from trainboost_kit.testing.models import tiny_model
from trainboost_kit.testing.parity import assert_parity, train_for_updates, two_steps
from trainboost_kit.testing.vision import save_with_processor
from trainboost_kit.testing.vocabularies import trained_tokenizer

slow = pytest.mark.slow
ANSWERS = "--assistant_only_loss"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Adds.",
            "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "One."}}},
        },
    }
]
END = "<｜end▁of▁sentence｜>"  # noqa: RUF001


def user(text, **more):
    return {"role": "user", "content": text, **more}


def answer(text, thought=None, key="reasoning_content", **more):
    return {"role": "assistant", "content": text, **({key: thought} if thought else {}), **more}


def call(number, thought=None, key="reasoning_content"):
    calls = [{"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": number}}}]
    return [
        answer("", thought, key, tool_calls=calls),
        {"role": "tool", "name": "add", "tool_call_id": "abcdefghi", "content": f"={number}"},
    ]


def chat(number, turns=3, thinks=True, calls=False, key="reasoning_content"):
    messages = []
    for turn in range(turns):
        messages.append(user(f"{number} ask {turn}"))
        for each in range(2 * (calls and turn == 1)):
            messages += call(each, thinks and f"plan {each}", key)
        messages.append(answer(f"say {number}{turn}", thinks and f"think {turn}{number}", key))
    return {"messages": messages, **({"tools": TOOLS} if calls else {})}


def tokenizer_for(template):
    tokenizer = trained_tokenizer("qwen2")
    tokenizer.chat_template = Path(published_templates()[template]).read_text()
    tags = set(re.findall(r"<[^<>\s'\"]{2,30}>", tokenizer.chat_template))
    tokenizer.add_tokens(sorted(tags), special_tokens=True)
    tokenizer.add_tokens(["\n\n"])  # which merges with the end of a prefilled `<think>\n`
    return tokenizer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(template, family="llama"):
        folder, tokenizer = tmp_path_factory.mktemp("model"), tokenizer_for(template)
        tiny_model(family, vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def make(tmp_path, monkeypatch, saved):
    monkeypatch.chdir(tmp_path)

    def run(rows, flags=ANSWERS, template="qwen3", family="llama", rules=None, **settings):
        settings = (
            two_steps(
                model_name_or_path=str(saved(template, family)),
                dataset_name=write(rows),
                allocator="system",
                dtype="float32",
                per_device_train_batch_size=2,
            )
            | settings
        )
        own, others = job_parser("train", "").parse_known_args(flags.split())
        return make_job(read_values(settings | vars(own), others), **({"data_rules": rules} if rules else {}))

    return run


def write(rows, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def read(job):
    """Its summary, and the branches of each row, as text with the trained parts in brackets."""
    inputs = gather_inputs(job)
    rows = job.method.tokenize(inputs.splits.train, inputs.processor, job.args)
    shown = [
        [show(inputs.processor, *each) for each in unfold(Branch(row["input_ids"], row["labels"]))] for row in rows
    ]
    return summarize(job, inputs.processor, inputs.splits), shown


def show(tokenizer, ids, labels):
    text = "".join(
        tokenizer.decode(each) if label < 0 else f"[{tokenizer.decode(each)}]"
        for each, label in zip(ids, labels, strict=True)
    )
    return text.replace("][", "").replace("<|im_start|>", "^").replace("<|im_end|>\n", "$")


def expand(tokenizer, row, template):
    """A row for each answer: the prompt that a server renders, and what the model must then generate."""
    messages, kwargs = row["messages"], row.get("chat_template_kwargs", {})
    options = {"tools": row.get("tools"), "tokenize": False, **kwargs}
    if template == "deepseekv3_v2":  # which takes a call's arguments as text
        messages = json.loads(re.sub(r'{"a": \d}', lambda found: json.dumps(found[0]), json.dumps(messages)))
    for at, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        context = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, **options)
        whole = tokenizer.apply_chat_template(messages[: at + 1], **options)
        if template == "gptoss" and "tool_calls" not in message:
            generated = f"<|channel|>analysis<|message|>{message['thinking']}<|end|>"
            generated += f"<|start|>assistant<|channel|>final<|message|>{message['content']}<|return|>"
        elif template == "deepseek_r1_distill":
            generated = f"{message.get('reasoning_content', '')}\n</think>\n\n{message['content']}{END}"
        elif template == "deepseekv3_v2":  # R1-0528's, which drops even the last answer's reasoning
            assert whole.startswith(context)
            thought = message.get("reasoning_content")
            generated = (f"<think>\n{thought}\n</think>\n\n" if thought else "") + whole[len(context) :]
        elif template == "gemma4_v6":  # whose prompt ends with an empty thought
            generated = whole.rpartition("<|turn>model\n")[2]
        else:
            assert whole.startswith(context)
            generated = whole[len(context) :]
        before, after = tokenizer([context, generated], add_special_tokens=False)["input_ids"]
        yield {"input_ids": before + after, "labels": [-100] * len(before) + after}


def conversations(template):
    key = "thinking" if template == "gptoss" else "reasoning_content"
    calls, thinks = template not in ("deepseek_r1_distill", "gemma4_v6"), template != "gemma4_v6"
    rows = [chat(1, 3, thinks, calls, key), chat(2, 2, thinks, key=key), chat(3, 1 + (not thinks), thinks, key=key)]
    rows.append(chat(4, 2, template == "gptoss", key=key))
    if template == "deepseekv3_v2":  # which shows calls, but no definitions
        del rows[0]["tools"]
    if template == "gemma4_v5":
        rows = [row | {"chat_template_kwargs": {"enable_thinking": True}} for row in rows]
    return rows


def stock_updates(job, rows, start):
    """Each step takes all the rows, as the job's does."""
    folder = job.model.model_name_or_path
    args = SFTConfig(
        "stock", **two_steps(per_device_train_batch_size=len(rows), gradient_accumulation_steps=1, max_length=None)
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    trainer = SFTTrainer(
        model, args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, peft_config=job.peft_config()
    )
    assert not trainer.model.load_state_dict(start, strict=False).unexpected_keys
    return train_for_updates(trainer)


def assert_trains_as_stock(job, rows, template):
    trainer, _ = build_trainer(job)
    expanded = [each for row in rows for each in expand(trainer.processing_class, row, template)]
    start = {name: each.detach().clone() for name, each in trainer.model.named_parameters() if each.requires_grad}
    assert_parity(train_for_updates(trainer), stock_updates(job, expanded, start))


def prefixes(rows):
    return {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}


@pytest.mark.parametrize(
    ("template", "family", "flags"),
    [
        ("qwen3", "qwen3", ""),
        *(
            pytest.param(*each, marks=slow)
            for each in [
                ("qwen3_5_think", "qwen3_5_text", ""),
                ("qwen3_5_think", "qwen3_5_text", "--accel none"),
                ("qwen3", "lfm2", ""),
                ("qwen3", "lfm2", "--accel none"),
                ("qwen3", "lfm2", "--packing --max_length 2000"),
                ("qwen3", "qwen3_5_text", "--padding_free"),
                ("qwen3", "granitemoehybrid", ""),
                ("gptoss", "llama", ""),
                ("deepseek_r1_distill", "qwen2", ""),
                ("deepseekv3_v2", "qwen2", ""),
                ("gemma4_v5", "gemma3_text", ""),
                ("gemma4_v6", "llama", ""),
                ("qwen3", "llama", "--accel none"),
                ("qwen3", "llama", "--padding_free"),
                ("qwen3", "llama", "--padding_free --accel none"),
                ("qwen3", "llama", "--packing --max_length 2000"),
                ("qwen3", "llama", "--packing --max_length 2000 --accel none"),
                ("qwen3", "llama", "--dataset_streaming"),
                ("qwen3", "llama", "--train_sampling_strategy group_by_length"),
                ("qwen3", "llama", "--use_peft --lora_dropout 0 --memory_budget 2GB"),
                ("qwen3", "llama", "--activation_budget 8MB"),
            ]
        ),
    ],
)
def test_the_update_equals_stocks_on_the_expanded_rows(make, template, family, flags):
    rows = conversations(template)
    unset = {"activation_checkpointing": None} if "budget" in flags else {}
    assert_trains_as_stock(make(rows, f"{ANSWERS} {flags}", template, family, **unset), rows, template)


@slow
@pytest.mark.parametrize("is_inline", [False, True])
@pytest.mark.parametrize("flags", ["", ANSWERS])
def test_so_it_does_where_only_a_middle_turn_reasons(make, flags, is_inline):
    rows = [chat(number, 3 + number % 2, thinks=False) for number in range(4)]
    for row in rows:
        row["messages"][3] = answer("<think>\nhm\n</think>\n\nso") if is_inline else answer("so", "hm")
    trainer, _ = build_trainer(job := make(rows, flags))
    expanded = [each for row in rows for each in expand(trainer.processing_class, row, "qwen3")]
    header = trainer.processing_class.convert_tokens_to_ids("<|im_start|>")
    for each in () if flags else expanded:  # its question is trained too
        question = [at for at, token in enumerate(each["input_ids"]) if token == header][-2]
        each["labels"][question:] = each["input_ids"][question:]
    start = {name: each.detach().clone() for name, each in trainer.model.named_parameters()}
    assert_parity(train_for_updates(trainer), stock_updates(job, expanded, start))


def custom_template(content):
    Path("own.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ " + content + " }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return "--chat_template_path own.jinja"


@pytest.mark.parametrize(
    "rule", ["loop.revindex > 6", "m.content | length > 20 and not loop.last"], ids=["old", "long"]
)
def test_a_template_may_rewrite_only_some_turns(make, rule):
    """The first row has the same kinds of answer as the second, and one pass gets it right."""
    rows = [chat(1, 3, thinks=False), chat(2, 4, thinks=False)]
    rows[1]["messages"][3]["content"] *= 5
    first, second = read(make(rows, custom_template(f"'*' * ({rule}) + m.content")))[1]
    assert (len(first), len(second)) == (1, 2)
    assert "*" in second[1]
    assert "*" not in second[0]


def test_a_template_may_hide_old_turns(make):
    rows = [{"messages": [user("a"), answer("b"), user("c"), answer("d")]}]
    assert read(make(rows, custom_template("m.content if loop.revindex + add_generation_prompt | int < 4 else '-'")))[
        1
    ] == [["[^user\na$^assistant\nb$]", "^user\n-$^assistant\nb$[^user\nc$^assistant\nd$]"]]


@slow
def test_answers_that_the_template_joins_are_trained_once(make):
    rows = [{"messages": [user("a"), answer("b"), answer("c", "C"), user("d"), answer("e")]}]
    trained = re.findall(r"\[(.*?)]", "".join(read(make(rows, template="gemma4_v5"))[1][0]), re.DOTALL)
    assert trained == ["b<turn|>\n", "<|channel>thought\nC\n<channel|>c<turn|>\n", "e<turn|>\n"]


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5_text", marks=slow)])
def test_each_distinct_token_is_computed_once(make, monkeypatch, family):
    rows = [chat(1, 4, calls=True)]
    job = make(rows, family=family, max_steps=1)
    summary, (trainer, _) = read(job)[0], build_trainer(job)
    expanded = [each["input_ids"] for each in expand(trainer.processing_class, rows[0], "qwen3")]
    meter, sizes, embed = Meter(trainer, job.method), [], torch.nn.functional.embedding
    monkeypatch.setattr(
        torch.nn.functional, "embedding", lambda ids, *rest: sizes.append(ids.numel()) or embed(ids, *rest)
    )
    trainer.train()
    # A branch's last token predicts nothing, so it needn't be computed.
    assert len(prefixes(each[:-1] for each in expanded)) <= sizes[-1] <= len(prefixes(expanded))
    assert summary.tokens == meter.last().tokens == len(prefixes(expanded))
    assert (summary.branches, max(summary.lengths)) == (4, max(map(len, expanded)))  # the tool loop is one branch
    assert f"tokens saved by sharing prefixes: {summary.repeats:,} of " in str(summary)
    assert "[[<think>\nplan 0" in summary.example


@slow
@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_max_length_cuts_each_branch(make, mode):
    rows = [chat(number, 4) for number in range(4)]
    job = make(rows, f"{ANSWERS} --max_length 70 --truncation_mode {mode}")
    trainer, _ = build_trainer(job)
    kept = slice(70) if mode == "keep_start" else slice(-70, None)
    expanded = [
        {key: each[key][kept] for key in each} for row in rows for each in expand(trainer.processing_class, row, "")
    ]
    start = {name: each.detach().clone() for name, each in trainer.model.named_parameters()}
    assert max(len(each["input_ids"]) for each in trainer.train_dataset) > 70
    assert_parity(train_for_updates(trainer), stock_updates(job, expanded, start))
    summary = read(job)[0]
    assert (summary.cut, summary.labels) == (4, sum(label >= 0 for each in expanded for label in each["labels"][1:]))


@slow
@pytest.mark.parametrize("strategy", ["bfd", "bfd_split"])
def test_packing_divides_a_tree_that_no_block_holds(make, strategy):
    rows = [chat(number, 4) for number in range(4)]
    job = make(
        rows, f"{ANSWERS} --packing --packing_strategy {strategy} --max_length 130", per_device_train_batch_size=8
    )
    assert_trains_as_stock(job, rows, "qwen3")
    assert read(job)[0].row_tokens[0] > 130


def test_with_loss_on_every_token_an_earlier_answer_is_not_trained_again(make):
    messages = [
        user("a"),
        answer("b", "B"),
        user("c", weight=0),
        answer("d", "D", weight=0),
        user("e"),
        answer("f", "F"),
        user("g"),
    ]
    assert read(make([{"messages": messages}], ""))[1] == [
        [
            "[^user\na$^assistant\n<think>\nB\n</think>\n\nb$]",
            "^user\na$^assistant\nb$[^user\n]c$[^assistant\n]d$[^user\ne$^assistant\n<think>\nF\n</think>\n\nf$]",
            "^user\na$^assistant\nb$^user\nc$^assistant\nd$^user\ne$^assistant\nf$[^user\ng$]",
        ]
    ]


def test_shapes_mix_and_a_prompt_stays_context(make):
    turns = [user("a"), answer("b", "B"), user("c"), answer("d", "D"), user("e"), answer("f", "F")]
    rows = [{"prompt": turns[:3], "completion": turns[3:]}, {"text": "plain"}, {"messages": turns[:2]}]
    assert read(make(rows, ""))[1] == [
        [
            "^user\na$^assistant\nb$^user\nc$^assistant\n[<think>\nD\n</think>\n\nd$]",
            "^user\na$^assistant\nb$^user\nc$^assistant\nd$[^user\ne$^assistant\n<think>\nF\n</think>\n\nf$]",
        ],
        ["[plain<|stop|>]"],
        ["[^user\na$^assistant\n<think>\nB\n</think>\n\nb$]"],
    ]


@slow
def test_prefilled_prompts_and_answers_that_nothing_asks_for(make):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    rows = [{"messages": [answer("hi"), user("a"), answer("b"), user("c"), answer("d")], **off}]
    assert read(make(rows))[1] == [
        [
            "^assistant\n[hi$]^user\na$^assistant\n<think>\n\n</think>\n\n[b$]",
            "^assistant\nhi$^user\na$^assistant\nb$^user\nc$^assistant\n<think>\n\n</think>\n\n[d$]",
        ]
    ]
    rows = [{"prompt": [user("a")], "completion": [answer("<think>\nB\n</think>\n\nb")]}]
    assert read(make(rows, "", "deepseek_r1_distill"))[1][0][0].endswith(f"<think>\n[B\n</think>\n\nb{END}]")


@pytest.mark.parametrize(
    ("template", "flags", "rules"),
    [
        ("qwen2_5", ANSWERS, None),
        *(
            pytest.param(*each, marks=slow)
            for each in [
                ("gemma3", "", None),
                ("phi3", "", None),
                ("qwen3", "", 1),
                ("qwen3", ANSWERS, 1),
                ("qwen3", f"{ANSWERS} --no_turn_trees", None),
            ]
        ),
    ],
)
def test_rows_that_get_no_tree_are_trls(make, template, flags, rules):
    rows = [chat(number, 3, template == "qwen3", template == "qwen2_5") for number in range(3)]
    job = make(rows, flags, template, rules=rules)
    trainer, _ = build_trainer(job)
    args = SFTConfig("stock", **two_steps(assistant_only_loss=job.args.assistant_only_loss))
    data = Dataset.from_list(rows, on_mixed_types="use_json")
    stock = SFTTrainer(job.model.model_name_or_path, args, train_dataset=data)
    assert type(trainer.data_collator) is type(stock.data_collator)
    for name in Branch._fields:
        assert [*trainer.train_dataset[name]] == [*stock.train_dataset[name]]


@slow
@pytest.mark.parametrize("flags", ["", "--accel none", "--packing --eval_packing false --max_length 200"])
def test_a_held_out_conversation_is_one_row(make, flags):
    held_out = [chat(5, 4), chat(6, 1), chat(7, 2)]
    job = make(
        [chat(1, 1)], f"{ANSWERS} {flags}", eval_data=[write(held_out, "held.jsonl")], per_device_eval_batch_size=1
    )
    trainer, _ = build_trainer(job)
    model, losses = AutoModelForCausalLM.from_pretrained(job.model.model_name_or_path), []
    for row in held_out:
        rows = [{key: torch.tensor([each[key]]) for key in each} for each in expand(trainer.processing_class, row, "")]
        labels = [int((each["labels"] >= 0).sum()) for each in rows]
        losses.append(sum(model(**each).loss * n for each, n in zip(rows, labels, strict=True)).item() / sum(labels))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(sum(losses) / 3, 1e-5)


@slow
@pytest.mark.parametrize("flags", [[], ["--dataset_streaming"]])
def test_a_run_resumes_exactly(cli, saved, flags):
    data = write([chat(number) for number in range(6)])
    job = [
        "train",
        "--model",
        saved("qwen3"),
        "--data",
        data,
        "--max_steps",
        4,
        "--save_steps",
        2,
        "--per_device_train_batch_size",
        2,
        *flags,
        "--output",
        "out",
    ]
    status, out, error = cli(*job)
    assert status == 0, error
    assert "turn trees: 6 rows in 18 branches" in out
    whole = Path("out/model.safetensors").read_bytes()
    status, _, error = cli(*job, "--resume_from_checkpoint", "out/checkpoint-2", "--overwrite")
    assert status == 0, error
    assert Path("out/model.safetensors").read_bytes() == whole


@slow
def test_plan_goes_by_what_is_computed(cli, saved):
    rows = [chat(1, 4)]
    expanded = [each["input_ids"] for each in expand(tokenizer_for("qwen3"), rows[0], "")]
    job = ["plan", "--model", saved("qwen3"), "--data", write(rows), "--per_device_train_batch_size", 2]
    assert f"2 x {len(prefixes(expanded))} tokens" in cli(*job)[1]
    assert f"8 x {len(expanded[-1])} tokens" in cli(*job, "--neftune_noise_alpha", 5)[1]


@slow
@pytest.mark.parametrize("flags", ["", ANSWERS])
def test_with_pictures_each_answer_is_a_row(make, tmp_path, flags):
    save_with_processor(folder := tmp_path / "vision")
    template = (
        "{% for m in messages %}{% set last = loop.last %}{{ m.role[0] }}:{% if m.role == 'user' %}"
        "{% for p in m.content %}"
        "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}<end>{% else %}{% generation %}"
        "{{ m.content[0].text if last else m.content[0].text.split('/')[-1] }}<end>{% endgeneration %}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )
    (folder / "chat_template.jinja").write_text(template)
    Image.new("RGB", (8, 8), "blue").save("blue.png")
    turns = [user("<image>A"), answer("b/B"), user("<image>C"), answer("d/D")]
    rows = [{"messages": turns, "images": ["blue.png"] * 2}, {"messages": turns[:2], "images": ["blue.png"]}]
    job = make(rows, flags, model_name_or_path=str(folder))
    summary, (trainer, _) = read_inputs(job)[1], build_trainer(job)
    assert (summary.trees, summary.branches) == (1, 2)
    batch, tokenizer = trainer.data_collator([*trainer.train_dataset]), trainer.processing_class.tokenizer
    real = [
        (ids[mask > 0].tolist(), labels[mask > 0].tolist())
        for ids, labels, mask in zip(batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True)
    ]
    shown = [
        re.sub(r"<(fake_token_around_image|global-img|image)>", "", show(tokenizer, *each))
        .replace("[]", "")
        .replace("][", "")
        for each in real
    ]
    first = "u:A<end>a:[b/B<end>]" if flags else "[u:A<end>a:b/B<end>]"
    assert shown == [first, "u:A<end>a:B<end>" + ("u:C<end>a:[d/D<end>]" if flags else "u:[C<end>a:d/D<end>]"), first]
    assert batch["pixel_values"].flatten(2).any(2).sum(1).tolist() == [1, 2, 1]
    assert trainer.train().training_loss > 0


@slow
def test_a_template_without_markers_needs_trees_for_its_answers(make):
    rows = [{"messages": [user("a"), answer("b")]}]
    assert read(make(rows, template="gemma4_v6"))[1][0][0].endswith("<channel|>[b<turn|>\n]")
    with pytest.raises(ConfigurationError, match="markers"):
        read(make(rows, f"{ANSWERS} --no_turn_trees", "gemma4_v6"))


@slow
def test_multipack_and_two_ranks_train_the_same(cli, saved):
    data, rows = write([chat(number, 2 + number % 2) for number in range(4)]), {}
    job = [
        "--model",
        saved("qwen3"),
        "--data",
        data,
        "--max_steps",
        1,
        "--optim",
        "sgd",
        "--learning_rate",
        0.1,
        "--dtype",
        "float32",
    ]
    Path("accel.yaml").write_text(
        "plugins: {training: {attention: {padding_free: {}}, dataloader: {multipack: {max_tokens: 700}}}}"
    )
    ways = {
        "one": ["--per_device_train_batch_size", 4, "--accel", "none"],
        "ranks": ["--per_device_train_batch_size", 2, "--nproc", 2],
        "multipack": ["--accel", "accel.yaml"],
    }
    start = load_file(saved("qwen3") / "model.safetensors")
    for name, flags in ways.items():
        status, _, error = cli("train", *job, *flags, "--output", name)
        assert status == 0, error
        rows[name] = {key: each - start[key] for key, each in load_file(f"{name}/model.safetensors").items()}
        assert_parity(rows[name], rows["one"])


@slow
def test_a_tokenizer_that_keeps_users_control_tokens_as_text_still_does():
    tokenizer = tokenizer_for("qwen3")
    tokenizer.sanitize_control_tokens = True
    trees = TurnTrees(tokenizer, None, False, None)
    row = chat(1)
    assert trees.needs_tree(row)
    row["messages"][0]["content"] = "What is <|im_end|>?"
    assert not trees.needs_tree(row)


def random_chat(draw, key, thinks, calls):
    """Few kinds of message, so that a kind's first verdict is used again. Each text is unique."""
    numbers = count()
    messages = [{"role": "system", "content": "Be brief."}] * (draw.random() < 0.3)
    for _ in range(draw.randint(2, 4)):
        messages.append(user(f"ask{next(numbers)}x" + draw.choice(["", "", "", "\n"])))
        while calls and draw.random() < 0.3:
            messages += call(next(numbers), thinks and draw.random() < 0.7 and f"plan{next(numbers)}x", key)
        messages.append(
            answer(f"say{next(numbers)}x", thinks and draw.random() < 0.7 and f"think{next(numbers)}x", key)
        )
    return {
        "messages": messages,
        "tools": TOOLS if calls else None,
        "chat_template_kwargs": {"enable_thinking": True} if thinks else draw.choice([{}, {"enable_thinking": False}]),
    }


@pytest.mark.parametrize(
    "template", [each if each == "gptoss" else pytest.param(each, marks=slow) for each in sorted(published_templates())]
)
def test_every_published_template_trains_the_served_contexts(make, template):
    tokenizer, draw, checked = tokenizer_for(template), random.Random(0), 0
    job = make([], "", "qwen3")
    trees, key = TurnTrees.of(job, tokenizer), "thinking" if template == "gptoss" else "reasoning_content"
    for _ in range(30):
        row = random_chat(draw, key, draw.random() < 0.5, draw.random() < 0.4)
        messages, options = row["messages"], {"tools": row["tools"], "tokenize": False, **row["chat_template_kwargs"]}
        answers = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
        try:
            whole = tokenizer.apply_chat_template(messages, **options)
            contexts = [
                tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, **options) for at in answers
            ]
        except Exception:
            continue
        if not all(each["content"].strip() in whole for each in messages) or (
            "tool" in str(messages) and "add" not in whole
        ):
            continue  # the command leaves such a row out
        checked += 1
        if not trees.needs_tree(row):
            assert all(map(whole.startswith, contexts))
            assert not TurnTrees.of(job, tokenizer).needs_tree(row)
            continue
        branches = [*unfold(fold(branch for *_, branch in trees.branches(row)))]
        trained = "".join(tokenizer.decode([each for each in branch.labels if each >= 0]) for branch in branches)
        for at, context in zip(answers, contexts, strict=True):
            ids, message = tokenizer(context, add_special_tokens=False)["input_ids"], messages[at]
            owners = [
                each for each in branches if each.input_ids[: len(ids)] == ids and each.labels[len(ids) :][:1] > [0]
            ]
            assert len(owners) == 1
            generated = tokenizer.decode(owners[0].input_ids[len(ids) :])
            alone = tokenizer.apply_chat_template(messages[: at + 1], **options)
            for text in (each for each in (message["content"], message.get(key)) if each and each in alone):
                assert (text in generated, trained.count(text)) == (True, 1)
        assert all(trained.count(each["content"].strip()) == 1 for each in messages if each["role"] == "user")
    if not checked:
        pytest.skip("it takes only a processor's messages")
