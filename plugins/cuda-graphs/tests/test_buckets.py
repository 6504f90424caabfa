"""Which sizes are captured, and the padded table. None of this needs a GPU."""

import random

import numpy as np
import pytest
import torch

from trainboost import AccelerationFramework, ConfigurationError
from trainboost_cuda_graphs.buckets import BucketChooser
from trainboost_kit.contracts.graphs import Sizes
from trainboost_kit.testing.models import padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients
from trainboost_padding_free.layout import arrange, share_prefixes


def serve(lengths):
    """How many buckets there are, how many calls get one, and the share of padding in those."""
    chooser, buckets, served = BucketChooser(12), set(), []
    for call in (Sizes(tokens, 4, 72) for tokens in lengths):
        if bucket := chooser.choose(call, buckets):
            assert bucket.holds(call)
            buckets.add(bucket)
            served.append((bucket.tokens, call.tokens))
    padded, real = np.sum(served, 0)
    return len(buckets), len(served), padded / real - 1


@pytest.mark.parametrize(("spread", "fewest"), [(0.5, 180), (0.9, 140)])
def test_twelve_buckets_serve_most_batches_with_little_padding(spread, fewest):
    draw = random.Random(0)
    buckets, served, padding = serve(sum(int(draw.lognormvariate(4.8, spread)) for _ in range(4)) for _ in range(200))
    assert buckets <= 12
    assert served >= fewest
    assert padding <= 0.06


@pytest.mark.parametrize("lengths", [[2048], [2030, 2048, 2041, 2046]])
def test_packed_rows_get_hardly_any_padding(lengths):
    _, served, padding = serve(lengths * 50)
    assert served == 50 * len(lengths)
    assert padding < 0.005


def test_a_bucket_fixes_every_size_that_a_launch_reads():
    draw, bucket, seen = np.random.default_rng(0), Sizes(1024, 8, 1500), set()
    for _ in range(200):
        rows, length = draw.integers(1, 9), draw.integers(1, 600)
        tokens, positions = draw.integers(0, 99, (rows, length)), np.tile(np.arange(length), (rows, 1))
        tokens[:, : draw.integers(0, 300)] = 0
        documents = [row * length + np.arange(draw.integers(1, length + 1)) for row in range(rows)]
        shared = share_prefixes(documents, positions, tokens)
        spans = arrange(*shared, tokens.shape, torch.device("cpu"), None, {}).spans
        if bucket.holds(Sizes(spans.queries, len(spans.query_lengths), spans.keys - spans.queries)):
            spans = spans.padded(bucket)
            seen.add((*spans.places, spans.queries, spans.keys, spans.max_queries, spans.max_keys, spans.shares_keys))
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("others", "reason"),
    [
        ({"attention": {"padding_free": {}}}, "not on one GPU"),
        ({}, "training.attention.padding_free"),
        ({"attention": {"padding_free": {}}, "long_context": {"activation_budget": "1GB"}}, "memory budget"),
    ],
)
def test_what_has_no_graphs_trains_as_before_and_says_why(others, reason):
    framework = AccelerationFramework({"plugins": {"training": {"cuda_graphs": {}, **others}}})
    model, batch = framework.augmentation(tiny_model())[0], padded_batch(random_examples(3))
    assert_parity(gradients(model, batch), gradients(tiny_model(), batch))
    record = framework.report()["CudaGraphsPlugin"].patches["cuda_graphs"]
    assert not record.active
    assert reason in str(record)


@pytest.mark.parametrize("options", [{"max_memory": 5}, {"max_graphs": 0}, {"when": "never"}])
def test_bad_options_are_refused(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        AccelerationFramework({"plugins": {"training": {"cuda_graphs": options}}})
