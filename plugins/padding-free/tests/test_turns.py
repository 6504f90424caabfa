"""A later turn prefills only its new tokens, and gives stock's tokens whatever has happened to the model."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from peft import get_peft_model
from transformers import GenerationConfig, StopStringCriteria
from trl.trainer import grpo_trainer

import trainboost
from trainboost_kit.compat.trl_rollouts import allow_stop_strings
from trainboost_kit.models.engine import engine_of
from trainboost_kit.testing.models import FAMILIES, MIXTURES, VOCAB, lora_config, tiny_model, tiny_tokenizer
from trainboost_kit.testing.parity import assert_parity, train_for_updates, two_steps
from trainboost_padding_free.ops.prompt_pool import PromptPool
from trainboost_padding_free.patches import sampling, turns

ENDS = list(range(1, VOCAB, 9))  # so many that rows finish at different steps
PROMPTS = 2 * [[*range(20, 27), 40, 41], [*range(20, 27), 50]]
RESULT = [60, 61, 62]
OTHERS = [each for each in (*FAMILIES, *MIXTURES, "gpt2") if each != "gpt_oss"]


@pytest.fixture(autouse=True)
def short_calls_are_kept(monkeypatch):
    monkeypatch.setattr(turns, "_LEAST_STEPS", 3)


@pytest.fixture
def prefilled(monkeypatch):
    """The tokens in each prefill."""
    counts, start = [], PromptPool.start_pass
    monkeypatch.setattr(PromptPool, "start_pass", lambda pool, kept: counts.append(pool.pending) or start(pool, kept))
    return counts


def turn(model, rows, **options):
    """Each row with its answer, up to the end token."""
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    mask = torch.arange(width) >= torch.tensor([[width - len(row)] for row in rows])
    torch.manual_seed(width)
    options = {"do_sample": True, "max_new_tokens": 7, "eos_token_id": ENDS, "pad_token_id": 0} | options
    answers = model.generate(ids.to(model.device), attention_mask=mask.long().to(model.device), **options)[
        :, width:
    ].tolist()
    ends = [next((at + 1 for at, token in enumerate(each) if token in ENDS), len(each)) for each in answers]
    return [row + each[:end] for row, each, end in zip(rows, answers, ends, strict=True)]


def with_results(rows):
    return [row + RESULT for row in rows]


def distinct(rows):
    return {tuple(row[: end + 1]) for row in rows for end in range(len(row))}


def new_tokens(rows):
    """A row's last token has run only if the row stayed in the batch."""
    return len(distinct(with_results(rows)) - distinct([row[:-1] for row in rows]))


@pytest.mark.parametrize("family", ["gpt_oss", *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)])
def test_later_turns_of_some_rows_run_only_new_tokens(unpad, prefilled, family, backend):
    stock, ours = tiny_model(family).eval(), tiny_model(family).eval()
    unpad(ours)
    rows = turn(ours, PROMPTS)
    assert prefilled[-1] == len(distinct(PROMPTS))
    for chosen in ([3, 0, 2], [1, 0], [1]):
        earlier = [rows[at] for at in chosen]
        rows = turn(ours, with_results(earlier))
        assert rows == turn(stock, with_results(earlier))
        assert prefilled[-1] == new_tokens(earlier)


def test_a_rewritten_answer_keeps_its_prompt_and_a_repeated_call_nothing(unpad, prefilled):
    stock, ours = tiny_model().eval(), tiny_model().eval()
    unpad(ours)
    assert turn(ours, PROMPTS) == turn(ours, PROMPTS)
    assert prefilled[-1] == len(distinct(PROMPTS))
    rows = [PROMPTS[0] + RESULT, PROMPTS[1], [9, 8, 7]]
    assert turn(ours, rows) == turn(stock, rows)
    assert prefilled[-1] == 3 + 1 + 3


def _key_weight(model):
    return model.base_model.model.model.layers[0].self_attn.k_proj


def _fused_step(model, stack):
    weight = _key_weight(model).lora_B["default"].weight
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=0.5, fused=True).step()


def _swap_columns(model, stack):
    weight = _key_weight(model).base_layer.weight.data
    weight.copy_(weight.roll(2, 1))


def _swap_rows(model, stack):
    weight = _key_weight(model).lora_B["default"].weight.data
    weight[:2] = weight[:2].flip(0)


CHANGES = {
    "a fused step": _fused_step,
    "moved columns": _swap_columns,
    "one value": lambda model, stack: _key_weight(model).base_layer.weight.data[3, 5].add_(9),
    "a column's signs": lambda model, stack: _key_weight(model).base_layer.weight.data[:, 1].neg_(),
    "two rows": _swap_rows,
    "a state dict": lambda model, stack: model.load_state_dict({k: -v for k, v in model.state_dict().items()}),
    "a buffer": lambda model, stack: model.base_model.model.model.rotary_emb.inv_freq.mul_(2),
    "another adapter": lambda model, stack: model.set_adapter("other"),
    "no adapter": lambda model, stack: stack.enter_context(model.disable_adapter()),
    "a merge": lambda model, stack: model.merge_adapter(),
    "a scale": lambda model, stack: _key_weight(model).set_scale("default", 5),
    "a dtype": lambda model, stack: model.double(),
    "autocast": lambda model, stack: stack.enter_context(torch.autocast("cpu")),
    "inference mode": lambda model, stack: stack.enter_context(torch.inference_mode()),
    "a forward": lambda model, stack: model(torch.tensor(PROMPTS[:1])),
}


@pytest.mark.parametrize("change", [None, *CHANGES])
def test_any_change_of_the_model_drops_the_cache(unpad, prefilled, change):
    stock = get_peft_model(tiny_model(), lora_config(target_modules=["k_proj"]))
    stock.add_adapter("other", lora_config(target_modules=["k_proj"]))
    ours = copy.deepcopy(stock.eval())
    unpad(ours)
    rows = turn(ours, PROMPTS)
    with ExitStack() as stack:
        for model in (stock, ours) if change else ():
            CHANGES[change](model, stack)
        found = turn(ours, with_results(rows))
        assert change == "autocast" or found == turn(stock, with_results(rows))
    assert prefilled[-1] == (len(distinct(with_results(rows))) if change else new_tokens(rows))


@pytest.mark.parametrize("case", ["dropout", "little memory", "a copy"])
def test_nothing_is_kept_with(unpad, prefilled, monkeypatch, case):
    model = get_peft_model(tiny_model(), lora_config(lora_dropout=0.1)).train(case == "dropout")
    unpad(model)
    if case == "little memory":
        monkeypatch.setattr(turns, "free_memory", lambda device: 1000)
    rows = with_results(turn(model, PROMPTS))
    turn(copy.deepcopy(model) if case == "a copy" else model, rows)
    assert prefilled[-1] == len(distinct(rows))


def test_a_short_call_reads_the_weights_only_if_it_continues_the_last(unpad, prefilled, monkeypatch):
    unpad(model := tiny_model().eval())
    sums, checksum = [], turns._checksum
    monkeypatch.setattr(turns, "_checksum", lambda weights: sums.append(1) or checksum(weights))
    first = turn(model, PROMPTS, max_new_tokens=2)
    assert not sums
    second = turn(model, with_results(first), max_new_tokens=2)
    turn(model, with_results(second), max_new_tokens=2)
    assert prefilled[-2:] == [len(distinct(with_results(first))), new_tokens(second)]


def test_an_answer_is_prefilled_again_if_your_code_ran_between_its_steps(unpad, prefilled):
    stock, ours = tiny_model().eval(), tiny_model().eval()
    unpad(ours)

    def flip(ids, scores, **unused):
        ours.model.layers[0].self_attn.v_proj.weight.data.neg_()
        return torch.zeros(len(ids), dtype=torch.bool)

    rows = with_results(turn(ours, PROMPTS, stopping_criteria=[flip], max_new_tokens=4, min_new_tokens=4))
    assert turn(ours, rows) == turn(stock, rows)
    assert prefilled[-1] == len(distinct(rows) - distinct(PROMPTS))


@pytest.mark.slow
@pytest.mark.pretend_gpu(triton="off")
def test_on_a_gpu_your_loop_keeps_its_cache_from_the_second_turn(unpad, prefilled):
    stock, ours = tiny_model().eval().cuda(), tiny_model().eval().cuda()
    unpad(ours)
    first = turn(ours, PROMPTS)
    second = turn(ours, with_results(first))
    assert turn(ours, with_results(second)) == turn(stock, with_results(second))
    assert prefilled[-2:] == [len(distinct(with_results(first))), new_tokens(second)]


@pytest.mark.slow
def test_threads_take_turns_on_one_model(unpad):
    stock, ours = tiny_model().eval(), tiny_model().eval()
    unpad(ours)

    def episode(model, rows):
        for _ in range(3):
            rows = with_results(turn(model, rows, do_sample=False))
        return rows

    starts = [PROMPTS, PROMPTS, PROMPTS[:1]]
    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(episode, [ours] * 3, starts)] == [episode(stock, each) for each in starts]


@pytest.mark.parametrize("in_one_call", [True, False])
def test_the_engine_runs_only_a_later_turns_new_tokens(unpad, prefilled, in_one_call):
    def episodes(model):
        (engine := engine_of(model)).keeps_ends = True
        texts, waiting, found = [], [[70 + row, *PROMPTS[0]] for row in range(3 + 3 * in_one_call)], []

        def prompts():
            while waiting:
                texts.append(waiting.pop())
                yield texts[-1]

        while waiting:
            texts.clear()
            for each in engine.generate(
                prompts(), 9, 4 - 2 * in_one_call, stop=lambda row, tokens: tokens[-1] % 3 == 1
            ):
                found.append(texts[each.index] + each.tokens)
                if found[-1].count(60) < 2:
                    waiting.append(found[-1] + RESULT)
        return sorted(found)

    ours = tiny_model()
    unpad(ours)
    episodes(ours)
    prefilled.clear()
    found, firsts = episodes(ours), 3 + 3 * in_one_call
    assert found == episodes(tiny_model())
    assert sum(prefilled[2:]) == firsts * 10 + (len(found) - firsts) * 4  # the engine's check makes two passes


def train(trainer):
    torch.manual_seed(3)
    return train_for_updates(trainer)


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def grpo(folder, tools=None, dropout=0.0, **options):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja").read_text()
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=2048)
    own = {"generation_kwargs": {"max_new_tokens": 6}, "max_completion_length": 300, "max_tool_calling_iterations": 2}
    own |= {"num_generations": 2, "per_device_train_batch_size": 2, "activation_checkpointing": True}
    args = trl.GRPOConfig(folder, **two_steps(**own | options))
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in ("a?", "bcd?", "e?", "fg?")])
    seen = []

    def reward(completion_ids, **columns):
        seen.extend(completion_ids)
        return [float(sum(each) % 7) for each in completion_ids]

    model = get_peft_model(model, lora_config(lora_dropout=dropout))
    return trl.GRPOTrainer(model, reward, args, rows, processing_class=tokenizer, tools=tools), seen


@pytest.fixture
def calls_tools(monkeypatch):
    """Most answers are read as a call."""

    def parse(tokenizer, ids, **unused):
        call = {"type": "function", "function": {"name": "add", "arguments": {"a": ids[0], "b": 1}}}
        return {"role": "assistant", "content": ""} | ({"tool_calls": [call]} if ids[0] % 4 else {})

    monkeypatch.setattr(grpo_trainer, "parse_response", parse)


@pytest.mark.usefixtures("calls_tools")
@pytest.mark.parametrize("dropout", [0.0, pytest.param(0.1, marks=pytest.mark.slow)])
def test_trls_tool_loop_learns_as_stock_and_trains_without_the_cache(tmp_path, prefilled, monkeypatch, dropout):
    (stock, expected), (ours, found) = grpo(tmp_path, [add]), grpo(tmp_path, [add], dropout)
    trainboost.boost(ours)
    ours.model.generate(input_ids=torch.tensor(PROMPTS[:1]), max_new_tokens=1)  # the first call checks the model
    known, wanted, pools, keep, one_turn = set(), [], [], turns.LastTurn.keep, ours._generate_single_turn
    monkeypatch.setattr(
        turns.LastTurn, "keep", lambda last, each: pools.append(weakref.ref(each.pool)) or keep(last, each)
    )

    def count(prompts, *args, **kwargs):
        wanted.append(len(distinct(prompts) - known))
        answers = one_turn(prompts, *args, **kwargs)
        known.update(distinct([prompt + answer[:-1] for prompt, answer in zip(prompts, answers[0], strict=True)]))
        return answers

    def score(*args, score=ours._calculate_rewards):
        assert pools
        assert not any(each() for each in pools)
        known.clear()
        return score(*args)

    ours._generate_single_turn, ours._calculate_rewards = count, score
    prefilled.clear()
    gc.disable()
    try:
        updates = train(ours)
    finally:
        gc.enable()
    assert prefilled == wanted
    assert len(wanted) > 4
    if not dropout:
        assert_parity(updates, train(stock))
        assert found == expected


@pytest.mark.parametrize("way", ["arguments", "a config", "only a tokenizer"])
def test_stop_strings_are_served_and_their_rows_leave(unpad, monkeypatch, way):
    stock, ours, tokenizer, built = tiny_model().eval(), tiny_model().eval(), tiny_tokenizer(), []
    records, strings = unpad(ours), [tokenizer.decode(turn(stock, PROMPTS, eos_token_id=1)[0][9:11])]
    options = {"tokenizer": tokenizer, "eos_token_id": 1} | {
        "arguments": {"stop_strings": strings},
        "a config": {"generation_config": GenerationConfig(stop_strings=strings)},
        "only a tokenizer": {},
    }[way]
    expected, build = turn(stock, PROMPTS, **options), StopStringCriteria.__init__
    monkeypatch.setattr(StopStringCriteria, "__init__", lambda *args, **kw: built.append(build(*args, **kw)))
    assert turn(ours, PROMPTS, **options) == turn(ours, PROMPTS, **options) == expected
    assert records()["rollouts"].calls == 2
    assert (len(built), ours.generate.last_turn.take().steps[0]) == ((0, 6) if way == "only a tokenizer" else (1, 1))


@pytest.mark.parametrize("spread", [0.01, 3, 40])
def test_our_draws_are_torchs(spread):
    probabilities = (spread * torch.randn(300, 1000, generator=torch.Generator().manual_seed(1))).softmax(-1)
    ours, stock = (torch.Generator().manual_seed(2) for _ in range(2))
    assert torch.equal(sampling.multinomial(probabilities, ours), probabilities.multinomial(1, generator=stock))
    rounded = probabilities.bfloat16()  # as a user's processor may leave them
    assert torch.equal(sampling.multinomial(rounded, ours), rounded.multinomial(1, generator=stock))
    assert sampling.draws_as_torch()
    with pytest.raises(RuntimeError, match="nan"):
        sampling.multinomial(probabilities * torch.nan)


@pytest.mark.slow
def test_grpo_ends_a_completion_at_its_stop_string(tmp_path):
    options = {"max_steps": 1, "generation_kwargs": {"max_new_tokens": 9, "stop_strings": [*map(chr, range(65, 110))]}}
    (stock, expected), (ours, found) = grpo(tmp_path, **options), grpo(tmp_path, **options)
    allow_stop_strings(stock, stock.model.get_base_model())
    framework = trainboost.boost(ours)
    assert_parity(train(ours), train(stock))
    assert found == expected
    stops = ours.processing_class.convert_tokens_to_ids(options["generation_kwargs"]["stop_strings"])
    assert all(token not in stops for each in found for token in each[:-1])
    assert len({len(each) for each in found if each[-1] in stops}) > 1
    assert framework.report()["PaddingFreePlugin"].patches["rollouts"].calls == 1


@pytest.mark.slow
@pytest.mark.usefixtures("calls_tools")
def test_stop_strings_keep_the_cache_between_turns_and_the_model_picklable(tmp_path, prefilled):
    trainer, _ = grpo(tmp_path, [add], max_steps=1, generation_kwargs={"max_new_tokens": 6, "stop_strings": ["zz"]})
    trainboost.boost(trainer)
    pickle.loads(pickle.dumps(trainer.model))
    train(trainer)
    assert prefilled[-1] < max(prefilled) / 2
