"""Encoders and encoder-decoders give stock's gradients and outputs with no work on their padding."""

import copy
import gc
import io
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import FunctionType

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

from trainboost import boost
from trainboost_devtools.ranks import on_ranks
from trainboost_kit.testing.parity import assert_parity, gradients, train_for_updates, two_steps

LENGTHS, WIDTH, ANSWERS = (12, 5, 9, 3), 12, (2, 7, 4, 1)
HEADS = {
    "classes": tf.AutoModelForSequenceClassification,
    "tokens": tf.AutoModelForTokenClassification,
    "masked": tf.AutoModelForMaskedLM,
    "spans": tf.AutoModelForQuestionAnswering,
    "seq2seq": tf.AutoModelForSeq2SeqLM,
    "bare": tf.AutoModel,
}
SIZES = {
    16: "hidden_size d_model dim embedding_size pooler_hidden_size",
    24: "intermediate_size d_ff hidden_dim encoder_ffn_dim decoder_ffn_dim",
    8: "d_kv",
    2: "num_attention_heads num_heads n_heads encoder_attention_heads decoder_attention_heads eos_token_id "
    "num_hidden_layers num_layers num_decoder_layers n_layers encoder_layers decoder_layers",
    1: "pad_token_id bos_token_id cls_token_id sep_token_id",
    64: "vocab_size max_position_embeddings",
}
SPECIAL = {
    "deberta-v2": {
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 6,
        "share_att_key": True,
    },
    "deberta": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "modernbert": {"local_attention": 4, "layer_types": ["full_attention", "sliding_attention"]},
    "t5": {"feed_forward_proj": "gated-gelu"},
    "esm": {"position_embedding_type": "rotary"},
    "longt5": {"local_radius": 3},
}
ENCODERS = "roberta xlm-roberta distilbert electra mpnet deberta deberta-v2 modernbert albert camembert ernie esm"
ENCODERS += " gte nomic_bert eurobert megatron-bert roformer rembert data2vec-text roberta-prelayernorm"
PAIRS = "mt5 umt5 longt5 bart mbart marian pegasus m2m_100 blenderbot plbart mvp"


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


def make(family, head, dropout=0.0, **settings):
    """With large weights and biases, since default ones hide faults."""
    defaults = tf.AutoConfig.for_model(family).to_dict()
    options = {name: size for size, names in SIZES.items() for name in names.split() if name in defaults}
    options |= {name: dropout for name, value in defaults.items() if "dropout" in name and type(value) in (int, float)}
    options |= {name: 0.0 for name in defaults if "layerdrop" in name} | {"decoder_start_token_id": 1}
    config = tf.AutoConfig.for_model(family, **options | SPECIAL.get(family, {}) | settings)
    torch.manual_seed(0)
    model = HEADS[head].from_config(config).train()
    for name, weight in model.named_parameters():
        name = name.removeprefix(model.base_model_prefix)  # one family has "norm" in its name
        weight.data.normal_(float("norm" in name.lower() and "bias" not in name), 0.25)
    return model


def make_batch(head, lengths=LENGTHS):
    generator = torch.Generator().manual_seed(1)
    ends = torch.tensor(lengths)[:, None]
    real, ids = torch.arange(WIDTH) < ends, torch.randint(3, 64, (len(lengths), WIDTH), generator=generator)
    batch = {"input_ids": ids.scatter(1, ends - 1, 2).where(real, 1), "attention_mask": real.long()}
    if head == "spans":
        return batch | {"start_positions": ends[:, 0] - 2, "end_positions": ends[:, 0] - 1}
    labels = {
        "classes": ids[:, 0] % 2,
        "tokens": (ids % 2).where(real, -100),
        "masked": ids.where(real & (ids % 3 == 0), -100),
        "seq2seq": ids[:, :7].where(torch.arange(7) < torch.tensor(ANSWERS[: len(lengths)])[:, None], -100),
    }
    return batch | ({"labels": labels[head]} if head in labels else {})


def with_lora(model):
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.enable_input_require_grads()
    return model


@pytest.fixture
def pair(unpad):
    """Gives a stock model, an unpadded copy, and a function that reads the copy's record."""

    def build(*args, prepare=lambda model: model, **kwargs):
        stock = prepare(make(*args, **kwargs))
        patches = unpad(ours := copy.deepcopy(stock))
        return stock, ours, lambda: patches()["unpadding"]

    return build


@pytest.fixture
def products(monkeypatch):
    """The rows and outputs of each linear layer's call."""
    found, linear = [], torch.nn.functional.linear

    def spy(x, weight, bias=None):
        found.append((x.shape[:-1].numel(), len(weight)))
        return linear(x, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", spy)
    return found


@pytest.mark.parametrize(
    ("family", "head"),
    [
        *[("bert", "classes"), ("bert", "masked"), ("t5", "seq2seq"), ("mpnet", "tokens")],
        *slow(("bert", "tokens"), ("bart", "classes"), ("t5", "classes")),
        *slow(*[(family, head) for family in ENCODERS.split() for head in ("classes", "masked")]),
        *slow(*[(family, "seq2seq") for family in PAIRS.split()]),
    ],
)
def test_gradients_equal_stock(pair, products, family, head):
    stock, ours, record = pair(family, head)
    batch = make_batch(head)
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert (record().calls, record().fallbacks, record().left) == (1, {}, {})
    products.clear()
    ours(**batch)
    assert next(rows for rows, outputs in products if outputs in (24, 48) and rows > 12) == sum(LENGTHS)


def test_unread_positions_are_skipped_in_the_last_layer_and_the_head(pair, products):
    _, classifier, _ = pair("bert", "classes")
    _, t5, record = pair("t5", "seq2seq")
    classifier(**make_batch("classes"))
    assert [rows for rows, outputs in products if outputs == 24][-2:] == [sum(LENGTHS), len(LENGTHS)]
    t5(**make_batch("seq2seq"))
    assert products[-2:] == [(sum(ANSWERS), 16), (sum(ANSWERS), 64)]
    assert record().backend


def _odd_batches(head):
    batch = make_batch(head)
    mask = batch["attention_mask"]
    holes, empty, left = mask.clone(), mask.clone(), mask.clone()
    holes[2, 3], empty[1], left[1] = 0, 0, mask[1].flip(0)
    yield from (batch | {"attention_mask": each} for each in (holes, empty, left, mask.bool()))
    yield make_batch(head, (5,))
    if head != "classes":
        labels = batch["labels"].clone()
        labels[1], labels[3, -1] = -100, 1
        yield batch | {"labels": labels}
    if head == "seq2seq":
        yield batch | {"attention_mask": None}
        decoder_mask = (batch["labels"] >= 0).long()
        decoder_mask[2, 0] = 0
        yield batch | {"decoder_attention_mask": decoder_mask}


@pytest.mark.parametrize(
    ("family", "head", "attention"),
    [
        ("bert", "classes", "sdpa"),
        ("t5", "seq2seq", "eager"),
        *slow(("bert", "tokens", "eager"), ("t5", "seq2seq", "sdpa"), ("bart", "seq2seq", "sdpa")),
        *slow(("modernbert", "masked", "eager"), ("deberta-v2", "classes", "eager"), ("mpnet", "classes", "eager")),
    ],
)
def test_odd_masks_and_labels(pair, family, head, attention):
    stock, ours, record = pair(family, head, attn_implementation=attention)
    for count, batch in enumerate(_odd_batches(head), 1):
        assert_parity(gradients(ours, batch), gradients(stock, batch))
        assert record().calls == count


@pytest.mark.parametrize("is_reentrant", [False, *slow((True,))])
@pytest.mark.parametrize(("family", "head"), [("t5", "seq2seq"), *slow(("bert", "classes"), ("deberta-v2", "masked"))])
def test_checkpointed_adapters_recompute_their_own_batch(pair, family, head, is_reentrant):
    *models, record = pair(family, head, prepare=with_lora)
    found = []
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        sum(model(**make_batch(head, lengths)).loss for lengths in (LENGTHS, (4, 12, 6))).backward()
        found.append({name: each.grad for name, each in model.named_parameters() if each.requires_grad})
    assert_parity(*found[::-1])
    assert record().calls == 2


@pytest.mark.parametrize(
    ("family", "head"), [("t5", "seq2seq"), ("bert", "tokens"), *slow(("bert", "masked"), ("bart", "seq2seq"))]
)
def test_outputs_that_are_read_later_equal_stock(pair, family, head):
    *models, record = pair(family, head)
    expected, actual = outputs = [model(**make_batch(head)) for model in models]
    assert record().calls == 1
    assert {name: isinstance(actual[name], type(each)) for name, each in expected.items()} == dict.fromkeys(
        actual, True
    )
    with pytest.warns(UserWarning, match="reads more than the loss"):
        actual.logits.sum()
    for name, value in expected.items():
        if isinstance(value, tf.Cache):
            assert actual[name].get_seq_length() == value.get_seq_length()
            assert_close(*(each[name].cross_attention_cache.layers[1].keys for each in outputs))
        else:
            assert_close(actual[name] + 0, value, atol=1e-4, rtol=1e-4)
    for output in outputs:
        (output.loss + output.logits.square().mean()).backward()
    assert_parity(*({name: each.grad for name, each in model.named_parameters()} for model in models[::-1]))
    assert_close(*(model(**make_batch(head)).logits for model in models), atol=0, rtol=0)
    assert record().calls == 1


@pytest.mark.filterwarnings("ignore:trainboost skips less work")
@pytest.mark.parametrize(("family", "head"), [("t5", "seq2seq"), ("bert", "tokens")])
def test_later_logits_have_the_dropout_masks_of_their_loss(pair, family, head):
    _, ours, record = pair(family, head, dropout=0.3)
    output = ours(**(batch := make_batch(head)))
    state = torch.get_rng_state()
    assert_close(torch.nn.functional.cross_entropy(output.logits.transpose(1, 2), batch["labels"]), output.loss)
    assert torch.equal(torch.get_rng_state(), state)
    assert record().calls == 1
    assert ours(**batch).loss != output.loss


@pytest.mark.filterwarnings("ignore:trainboost skips less work")
def test_code_that_sees_more_gets_stock(pair):
    *models, record = pair("bert", "classes", attn_implementation="eager")
    batch, seen = make_batch("classes"), []
    for option in ("output_hidden_states", "output_attentions"):
        assert_close(*(model(**batch, **{option: True}).to_tuple() for model in models), atol=0, rtol=0)
    assert_close(*(model.bert(batch["input_ids"], batch["attention_mask"])[0] for model in models), atol=0, rtol=0)
    for model in models:
        hook = model.bert.encoder.layer[1].output.register_forward_hook(lambda module, args, out: seen.append(out))
        model(**batch)
        hook.remove()
    assert_close(*seen, atol=0, rtol=0)
    assert record().calls == 0
    assert_close(*(model(batch["input_ids"], batch["attention_mask"], return_dict=False) for model in models))
    assert record().calls == 1


@pytest.mark.parametrize(
    ("family", "head", "settings", "reason"),
    [
        ("bert", "spans", {}, "start_positions"),
        ("bert", "classes", {"chunk_size_feed_forward": 4}, "depend on the batch's length"),
        ("deberta-v2", "classes", {"conv_kernel_size": 3}, None),
        *slow(
            ("bigbird_pegasus", "seq2seq", {}, "depend on the batch's length"),
            ("funnel", "classes", {}, "doesn't run all of its layers"),
            ("longformer", "classes", {"attention_window": 4}, "don't get the batch's shape"),
            ("convbert", "classes", {}, "convolutions"),
            ("fnet", "classes", {}, "no list of layers"),
            ("switch_transformers", "seq2seq", {}, "experts"),
            ("modernbert", "classes", {"classifier_pooling": "mean"}, None),
        ),
    ],
)
def test_what_is_not_proven_runs_stock(pair, family, head, settings, reason):
    stock, ours, record = pair(family, head, **settings)
    assert_parity(gradients(ours, make_batch(head)), gradients(stock, make_batch(head)))
    assert record().calls == 1 if reason is None else not record().calls and reason in str(record())


def test_a_new_head_is_checked_again(pair):
    *models, record = pair("bert", "classes")
    gradients(models[1], batch := make_batch("classes"))
    for model in models:  # the mean of all positions, padded ones included
        model.bert.pooler = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d((1, None)), torch.nn.Flatten())
    assert_parity(*(gradients(model, batch) for model in models[::-1]))
    assert (record().calls, record().fallbacks) == (1, {"its results depend on padded positions": 1})


@pytest.mark.parametrize("head", ["tokens", "classes"])
def test_a_head_that_starts_at_zero_is_checked_once_it_has_learnt(pair, head):
    stock, ours, record = pair("bert", head)
    ours.classifier.weight.data.zero_()
    ours(**(batch := make_batch(head)))
    assert not record().calls
    ours.load_state_dict(stock.state_dict())
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert record().calls == 1


def test_logits_that_are_sparse_only_with_labels_keep_their_padding(pair):
    *models, _ = pair("modernbert", "masked", sparse_prediction=True)
    batch = make_batch("masked") | {"labels": None}
    assert_close(*(model(**batch).logits for model in models), atol=0, rtol=0)


def test_quantisation_aware_training_sees_stocks_activations(pair):
    def observe(model):
        output = model.bert.encoder.layer[0].output
        output.dense = torch.nn.Sequential(output.dense, torch.ao.quantization.MinMaxObserver())
        return model

    *models, _ = pair("bert", "classes", prepare=observe)
    for model in models:
        model(**make_batch("classes"))
    assert_close(*(model.state_dict() for model in models), atol=0, rtol=0)


@pytest.mark.parametrize("module", [__name__, "transformers_modules.someone.modeling"])
def test_a_forward_from_elsewhere_runs_once_on_the_model_itself(unpad, config, module):
    def forward(self, **kwargs):
        self.calls += 1
        return tf.T5ForConditionalGeneration.forward(self, **kwargs)

    config["plugins"]["training"]["attention"]["padding_free"]["always_unpad"] = True
    model, forward = make("t5", "seq2seq"), FunctionType(forward.__code__, {"__name__": module, "tf": tf})
    model.__class__ = type("Counting", (type(model),), {"forward": forward, "calls": 0, "__module__": module})
    unpad(model)
    model(**make_batch("seq2seq"))
    assert model.calls == 1


def test_a_cache_that_is_asked_for_is_returned(pair, config):
    config["plugins"]["training"]["attention"]["padding_free"]["always_unpad"] = True
    *models, _ = pair("t5", "seq2seq")
    expected, actual = (model(**make_batch("seq2seq"), use_cache=True) for model in models)
    assert actual.keys() == expected.keys()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_classifier_serves_other_padding(pair):
    stock, ours, _ = pair("bert", "classes", prepare=lambda model: model.eval().requires_grad_(False))
    first, second = ([*make_batch("bare", lengths).values()] for lengths in (LENGTHS, (3, 12, 12, 7)))
    traced = torch.jit.trace(lambda *inputs: ours(*inputs).logits, first, check_trace=False)
    assert_close(traced(*second), stock(*second).logits)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "head"), [("bert", "classes"), ("t5", "seq2seq")])
def test_threads_share_a_model_from_its_first_batch(pair, family, head):
    def differentiate(model, lengths):
        names, weights = zip(*model.named_parameters(), strict=True)
        return dict(zip(names, torch.autograd.grad(model(**make_batch(head, lengths)).loss, weights), strict=True))

    stock, ours, record = pair(family, head)
    batches = [LENGTHS, (4, 12, 6), (3, 12)] * 3
    with ThreadPoolExecutor(4) as pool:
        for lengths, found in zip(batches, pool.map(partial(differentiate, ours), batches), strict=True):
            assert_parity(found, differentiate(stock, lengths))
    assert not record().fallbacks


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:trainboost skips less work")
@pytest.mark.parametrize(("family", "head"), [("bert", "classes"), ("bert", "tokens"), ("t5", "seq2seq")])
def test_ranks_may_differ_in_what_they_skip_and_read(pair, family, head):
    def train():
        rank, found = torch.distributed.get_rank(), []
        *models, record = pair(family, head)
        for model in models:
            replica = torch.nn.parallel.DistributedDataParallel(model)
            for step in range(3):
                batch = make_batch(head, (12,) if (rank, step) == (1, 0) else LENGTHS[rank:])
                output = replica(**batch)
                (output.loss + (output.logits.square().mean() if (rank, step) == (0, 1) else 0)).backward()
            found.append({name: each.grad for name, each in model.named_parameters()})
        assert_parity(*found[::-1])
        return record().calls

    assert min(on_ranks(2, train)) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("compiles_layers", [False, True])
def test_a_compiled_model_runs_stock(pair, compiles_layers):
    stock, ours, record = pair("bert", "classes")
    for module in ours.bert.encoder.layer if compiles_layers else [ours]:
        module.compile(backend="eager", fullgraph=True)
    assert_parity(gradients(ours, make_batch("classes")), gradients(stock, make_batch("classes")))
    assert not record().calls
    assert "compiled" in str(record())


@pytest.mark.slow
@pytest.mark.pretend_gpu(triton="off")
def test_a_gpu_unpads_only_where_it_may_pay(pair, monkeypatch):
    for family, head in (("bert", "classes"), ("t5", "seq2seq")):
        stock, ours, record = pair(family, head, prepare=lambda model: model.cuda())
        batch = {name: each.cuda() for name, each in make_batch(head).items()}
        ours(**batch)
        assert record().fallbacks == {"the batch has too little padding to gain on a GPU": 1}
        with monkeypatch.context() as patch:
            patch.setattr("trainboost_padding_free.patches.encoder._MIN_GPU_WORK", 0)
            assert_parity(gradients(ours, batch), gradients(stock, batch))
            with warnings.catch_warnings(action="ignore"):
                assert_close(*(model(**batch).logits + 0 for model in (ours, stock)), atol=1e-4, rtol=1e-4)
        assert record().calls == 2


def _joined_berts():
    halves = [
        make("bert", "bare", **options).config for options in ({}, {"is_decoder": True, "add_cross_attention": True})
    ]
    options = {"decoder_start_token_id": 1, "pad_token_id": 1}
    return tf.EncoderDecoderModel(tf.EncoderDecoderConfig.from_encoder_decoder_configs(*halves, **options))


def _t5gemma():
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 3}
    config = tf.T5GemmaConfig(encoder={**sizes}, decoder={**sizes}, vocab_size=64, attn_implementation="eager")
    return tf.T5GemmaForConditionalGeneration(config)


@pytest.mark.slow
@pytest.mark.parametrize("build", [_joined_berts, _t5gemma])
def test_halves_with_configs_of_their_own(unpad, build):
    patches, batch = unpad(ours := copy.deepcopy(stock := build())), make_batch("seq2seq")
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    batch["decoder_input_ids"] = stock.prepare_decoder_input_ids_from_labels(batch["labels"])
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert (patches()["unpadding"].calls, patches()["unpadding"].fallbacks) == (2, {})


def test_a_bare_encoder_is_unpadded_only_on_request(pair, config):
    batch = make_batch("bare")
    stock, ours, record = pair("bert", "bare")
    assert_close(ours(**batch)[0], expected := stock(**batch)[0], atol=0, rtol=0)
    assert "always_unpad" in str(record())
    config["plugins"]["training"]["attention"]["padding_free"]["always_unpad"] = True
    _, ours, record = pair("bert", "bare")
    assert_close(ours(**batch)[0], expected * batch["attention_mask"][..., None])
    assert record().calls == 1


class MeanPooled(tf.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask, labels):
        states = self.bert(input_ids, attention_mask)[0] * attention_mask[..., None]
        return tf.utils.ModelOutput(loss=torch.nn.functional.cross_entropy(self.classifier(states.mean(1)), labels))


@pytest.mark.parametrize("always_unpad", [False, True])
def test_a_head_of_the_users_is_unpadded_only_on_request(pair, config, always_unpad):
    config["plugins"]["training"]["attention"]["padding_free"]["always_unpad"] = always_unpad
    stock, ours, record = pair("bert", "classes", prepare=lambda model: MeanPooled(model.config))
    assert_parity(gradients(ours, make_batch("classes")), gradients(stock, make_batch("classes")))
    assert record().calls == always_unpad


def test_generation_copies_and_pickles(pair):
    stock, ours, record = pair("t5", "seq2seq")
    batch, expected = make_batch("seq2seq"), gradients(stock, make_batch("seq2seq"))
    gradients(ours, batch)
    torch.save(ours, file := io.BytesIO())
    for model in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_parity(gradients(model, batch), expected)
    assert record().calls == 2  # the pickle has a record of its own
    del batch["labels"]
    assert torch.equal(*(model.eval().generate(**batch, max_new_tokens=3, num_beams=2) for model in (ours, stock)))
    assert not record().fallbacks


def test_a_call_leaves_no_cycle(pair):
    _, ours, _ = pair("t5", "seq2seq")
    ours(**make_batch("seq2seq"))
    gc.disable()
    try:
        loss = weakref.ref(ours(**make_batch("seq2seq")).loss)
        assert loss() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("family", "head", "arguments"),
    [
        ("bert", "classes", {}),
        ("t5", "seq2seq", {}),
        *slow(("t5", "seq2seq", {"label_smoothing_factor": 0.1}), ("bert", "tokens", {"label_smoothing_factor": 0.1})),
        *slow(("t5", "seq2seq", {"predict_with_generate": True, "generation_max_length": 4}), ("bert", "masked", {})),
    ],
)
@pytest.mark.parametrize("prepare", [lambda model: model, *slow((with_lora,))], ids=["full", "lora"])
def test_a_boosted_trainer_learns_and_evaluates_as_stock(tmp_path, family, head, arguments, prepare):
    batch, found = make_batch(head), []
    if head == "seq2seq":
        batch["decoder_input_ids"] = make(family, head).prepare_decoder_input_ids_from_labels(batch["labels"])
    rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)] * 3
    for is_boosted in (True, False):
        args = tf.Seq2SeqTrainingArguments(tmp_path, **two_steps(label_names=["labels"], **arguments))
        trainer = tf.Seq2SeqTrainer(prepare(make(family, head)), args, train_dataset=rows)
        framework = boost(trainer) if is_boosted else None
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "trainboost")
            updates = train_for_updates(trainer)
            if framework:
                assert framework.report()["PaddingFreePlugin"].patches["unpadding"].calls == 4
            trainer.compute_metrics = lambda predictions: {}
            found.append((updates, trainer.predict(rows[:4]).predictions))
    assert_parity(found[0][0], found[1][0])
    assert_close(found[0][1], found[1][1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("family", "head"), [("bert", "classes"), *slow(("t5", "seq2seq"), ("mpnet", "masked"))])
def test_bfloat16_is_as_accurate_as_stock(tmp_path, family, head):
    batch = make_batch(head)
    rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)] * 3

    def train(is_narrow, is_boosted):
        trainer = tf.Trainer(
            make(family, head), tf.TrainingArguments(tmp_path, **two_steps(bf16=is_narrow)), None, rows
        )
        framework = boost(trainer) if is_boosted else None
        updates = torch.cat([each.flatten() for each in train_for_updates(trainer).values()])
        assert not framework or framework.report()["PaddingFreePlugin"].patches["unpadding"].calls == 4
        return updates

    exact = train(False, False)
    assert (train(True, True) - exact).norm() <= 1.5 * (train(True, False) - exact).norm()
