"""Does once what the trials have in common: reading the data, summing it up, and loading a frozen base."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from trainboost_cli.job.arguments import Job
from trainboost_cli.job.data import Splits
from trainboost_cli.job.loading import Inputs, gather_inputs, open_model, read_data
from trainboost_cli.job.vocabulary import template_path, tokenizer_of
from trainboost_cli.report.summary import Summary, summarize
from trainboost_cli.sweep.space import matches
from trainboost_kit.contracts.capabilities import Capability
from trainboost_kit.models.adapters import rewrites_base

OPTIMIZER = ("learning_rate", "lr_scheduler_*", "warmup_*", "weight_decay", "adam_*", "max_grad_norm", "optim*")
STEPS = ("num_train_epochs", "max_steps", "per_device_train_batch_size", "gradient_accumulation_steps")
ADAPTER = ("lora_r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora")

# What each shared part doesn't depend on. It is made again for each value of any other flag.
_SUMMARY = (*OPTIMIZER, "lora_alpha", "beta", "label_smoothing", "neftune_noise_alpha", "early_stopping_patience")
_DATA = (*_SUMMARY, *STEPS, *ADAPTER)
_BASE = (*_DATA, "loss_type", "max_length", "packing*", "dataset_name", "data_weights", "data_seed")
_MOST_KEPT = 8
_LARGE = 10_000  # entries: a vocabulary or its merges


class Shared:
    """Set `settings` to a trial's, then give its `Run` these methods."""

    def __init__(self) -> None:
        self.settings: Mapping[str, Any] = {}
        self._kept: dict[str, dict[str, Any]] = {"data": {}, "summary": {}, "base": {}}

    def read(self, job: Job) -> tuple[Inputs, Summary | None]:
        inputs = gather_inputs(job, read=self._read_data)
        return inputs, self._once("summary", _SUMMARY, [job], lambda: summarize(job, inputs.processor, inputs.splits))

    def open_base(self, job: Job, inputs: Inputs, dense_twin: bool) -> PreTrainedModel:
        """New modules and parameters around the same frozen storage. Weights that a trial changes are loaded again."""
        adapter, framework = job.peft_config(), inputs.framework
        is_changed = not adapter or rewrites_base(adapter) or getattr(adapter, "bias", "none") != "none"
        is_changed |= getattr(job.args, "use_vllm", False)  # which merges the adapter in place
        if is_changed or (framework and framework.provides(Capability.STREAMED_WEIGHTS)):
            self._kept["base"].clear()
            return open_model(job, inputs)
        is_seeded = job.method.scores or job.trained_tokens  # a new head, or new rows
        ignored = (*_BASE, *(() if is_seeded else ("seed", "lora_target_modules", *job.method.update_flags)))
        base = self._once("base", ignored, [job, job.args], lambda: open_model(job, inputs), most=1)
        return copy.deepcopy(base, {id(each): copy.copy(each) for each in (*base.parameters(), *base.buffers())})

    def _read_data(self, job: Job, config: PreTrainedConfig) -> tuple[Any, Splits]:
        processor, splits = self._once(
            "data", _DATA, [job, job.args, job.reader, config], lambda: read_data(job, config)
        )
        # A trainer may change its tokenizer's settings. Only with a template does it add to the large vocabulary.
        tokenizer = tokenizer_of(processor)
        large = [each for each in vars(tokenizer).values() if isinstance(each, dict | list) and len(each) > _LARGE]
        vocabulary = [] if template_path(job.args) else [getattr(tokenizer, "backend_tokenizer", None), *large]
        return copy.deepcopy(processor, {id(each): each for each in vocabulary}), splits

    def _once(
        self, part: str, ignored: tuple[str, ...], changed: list[Any], make: Callable[[], Any], most: int = _MOST_KEPT
    ) -> Any:
        """What `make` returns. If that is kept already, the attributes that it set on `changed` are set again."""
        kept = self._kept[part]
        key = repr({name: value for name, value in self.settings.items() if not matches(name, ignored)})
        if key not in kept:
            if len(kept) >= most:
                del kept[next(iter(kept))]
            before = [dict(vars(each)) for each in changed]
            result = make()
            pairs = zip(before, map(vars, changed), strict=True)
            kept[key] = (
                result,
                [{name: now[name] for name in now if now[name] is not old.get(name)} for old, now in pairs],
            )
        result, changes = kept[key]
        for each, attributes in zip(changed, changes, strict=True):
            vars(each).update(attributes)
        return result
