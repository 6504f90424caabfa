"""CUDA graphs in the two cases that have no gradient of stock's to compare with: dropout, and decoding."""

from typing import Any

import torch
from torch import Tensor

from trainboost_devtools.gpu_check.hosting import patch_records, slow_paths, strictly
from trainboost_devtools.gpu_check.plan import CheckSettings
from trainboost_devtools.gpu_check.results import Result, verdict
from trainboost_devtools.gpu_check.whole_models import Variant
from trainboost_kit.patching.parity import STOCK_ERROR_FACTOR, TOLERANCE
from trainboost_kit.testing.cases import relative_error
from trainboost_kit.testing.models import padded_batch

_STEP, _SLOPE_TOLERANCE = 0.01, 0.01


def check_dropout(settings: CheckSettings) -> Result:
    """Each replay draws new masks, a seed repeats them, and the gradient is the slope of the loss under those masks."""
    variant = Variant(settings, dtype="float32", dropout=0.3, graphs=True)

    def step(seed: int | None) -> tuple[float, Tensor]:
        if seed is not None:
            torch.manual_seed(seed)
        loss = model(**variant.batch(), use_cache=False).loss
        return loss.item(), torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights)])

    def loss_at(distance: float) -> float:
        for weight, first, slope in zip(weights, start, gradient.split([each.numel() for each in start]), strict=True):
            weight.data.copy_(first + distance / gradient.norm() * slope.view_as(first))
        return step(0)[0]

    with strictly() as problems:
        model, framework = variant.ours()
        variant.capture(model, framework)
        weights = [each for each in model.parameters() if each.requires_grad]
        start = [each.detach().clone() for each in weights]
        gradient, following, repeated = (step(seed)[1] for seed in (0, None, 0))
        error = abs((loss_at(_STEP) - loss_at(-_STEP)) / (2 * _STEP) / gradient.norm().item() - 1)
    if not relative_error(following, gradient) > 100 * TOLERANCE:
        problems.append("two replays draw the same masks")
    if not relative_error(repeated, gradient) <= TOLERANCE:
        problems.append("a seed doesn't repeat the masks")
    if not error <= _SLOPE_TOLERANCE:
        problems.append("the gradient is not that of the forward pass's masks")
    return verdict(f"the gradient is the loss's slope within {error:.1e}", problems + variant.slow_paths(framework))


@torch.no_grad()
def check_decoding(settings: CheckSettings) -> Result:
    """The logits of two sampled rollouts, with the weights moved between them, against stock's on the same tokens."""
    variant, texts = Variant(settings, graphs=True), []
    truth, stock = variant.stock(torch.float32).eval(), variant.stock(variant.precision).eval()
    with strictly() as problems:
        model, framework = variant.ours()
        for _ in range(2):
            tokens, mask, ours = _roll_out(model.eval(), variant)
            is_running = mask[:, -ours.shape[1] :].bool()
            exact, theirs = (_logits(each, tokens, mask, ours.shape[1])[is_running] for each in (truth, stock))
            error, usual = relative_error(ours[is_running], exact), relative_error(theirs, exact)
            texts.append(f"{error:.2e} against stock's {usual:.2e}")
            if not error <= STOCK_ERROR_FACTOR * usual:
                problems.append("the logits are off")
            for name, weight in (pair for each in (model, truth, stock) for pair in each.named_parameters()):
                weight.data = -weight.data if "lora_B" in name else weight.data.clone()
    records = patch_records(framework)
    needed = ["rollouts", *(["decode_graphs"] if settings.device == "cuda" else [])]
    problems += [f"{name} never ran" for name in needed if name not in records]
    return verdict(f"errors: {', '.join(texts)}", problems + slow_paths(framework, records.keys() - needed))


def _roll_out(model: Any, variant: Variant) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens but the last, which of them a running row was given, and the logits of each step."""
    device, logits = variant.settings.device, []
    prompts = {name: each.to(device) for name, each in padded_batch(variant.rows(), "left").items() if name != "labels"}
    copies, steps = (1, 7) if variant.settings.small else (8, 100)
    ends = list(range(1, model.config.vocab_size, 10 * steps if variant.settings.small else 40))

    def keep(ids: Tensor, scores: Tensor) -> Tensor:
        logits.append(scores.clone())
        return scores

    torch.manual_seed(0)
    options = {"num_return_sequences": copies, "max_new_tokens": steps, "eos_token_id": ends}
    tokens = model.generate(**prompts, **options, do_sample=True, logits_processor=[keep])[:, :-1]
    has_ended = torch.isin(tokens[:, prompts["input_ids"].shape[1] :], tokens.new_tensor(ends)).cumsum(1) > 0
    mask = torch.cat((prompts["attention_mask"].repeat_interleave(copies, 0), ~has_ended), 1)
    return tokens, mask, torch.stack(logits, 1)


def _logits(model: Any, tokens: Tensor, mask: Tensor, steps: int) -> Tensor:
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(tokens, attention_mask=mask, position_ids=positions, use_cache=False, logits_to_keep=steps).logits
