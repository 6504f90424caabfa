"""Makes each trial's job, and checks before any weights load that all can run and be compared."""

import hashlib
import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import Trainer

from trainboost import ConfigurationError
from trainboost_cli.credentials import without_secrets
from trainboost_cli.evaluation.in_training import check_metrics
from trainboost_cli.job.arguments import Job, changed_values, make_job
from trainboost_cli.job.loading import Inputs, for_one_process
from trainboost_cli.job.sizes import footprint_of
from trainboost_cli.run import ownership
from trainboost_cli.run.learning import check_flags
from trainboost_cli.sweep.record import WRITTEN
from trainboost_cli.sweep.sharing import ADAPTER, OPTIMIZER, STEPS, Shared
from trainboost_cli.sweep.space import Varied, matches
from trainboost_cli.terminal import say
from trainboost_kit.host.progress import phase
from trainboost_kit.models.files import absolute_name
from trainboost_kit.patching.attributes import replacing

# These change how a model is trained, and not what its held-out loss measures.
_KEEP_THE_LOSS = (
    *(*OPTIMIZER, *STEPS, *ADAPTER, "use_peft", "lora_*", "seed", "data_seed", "neftune_noise_alpha", "data_weights"),
    *("train_sampling_strategy", "dataloader_*", "early_stopping_patience", "activation_*", "gradient_checkpointing"),
)
_PRECISION = ("dtype", "bf16", "fp16", "accel", "load_in_4bit", "bnb_4bit_*", "use_bnb_nested_quant")
_HELD_OUT = 0.1
_ROWS_PER_LOOK_ROW = 25
_LEAST_LOOK_ROWS, _LEAST_FOR_TOKENS = 32, 8  # a loss on tokens has many figures from each row, and any other score one


class Jobs:
    """`parse` takes a value for each varied flag, as typed, and returns all of that job's values."""

    def __init__(
        self, space: list[Varied], parse: Callable[[list[str]], dict[str, Any]], environment: Mapping[str, Any] | None
    ) -> None:
        self.space, self.shared, self._environment = space, Shared(), environment
        firsts = [each.values[0] for each in space]
        self._common = for_one_process(first := parse(firsts))
        for at, each in enumerate(space):
            parsed = [parse([*firsts[:at], value, *firsts[at + 1 :]]) for value in each.values]
            for values in parsed:
                make_job(deepcopy(values))  # it refuses a flag that has no effect
                if each.key not in values or (each.key != "use_peft" and values["use_peft"] != first["use_peft"]):
                    raise ConfigurationError(f"{each.name} can't take these values in one sweep. See docs/sweep.md.")
            typed = [getattr(values[each.key], "value", values[each.key]) for values in parsed]
            if without_secrets([{each.key: value} for value in typed]) != [{each.key: value} for value in typed]:
                raise ConfigurationError(f"A value of {each.name} holds a secret, which the sweep would save. Drop it.")
            each.values = [value for place, value in enumerate(typed) if value not in typed[:place]]
        self.folder, self.overwrites = Path(self._common["output_dir"]), bool(self._common.get("overwrite"))
        self.metrics: list[str] = list(self._common.get("metric") or ["loss"])
        self.scored = [each for each in self.metrics if each != "loss"]
        self._settle_common()
        self.loss_problem = self._loss_problem()
        """Why the trials' held-out losses can't be compared, if they can't."""
        if self.metrics[0] == "loss" and self.loss_problem:
            raise ConfigurationError(
                f"The held-out loss can't rank these trials: {self.loss_problem}. Add --metric with a score that can, "
                "such as exact, number, accuracy or a reward. `trainboost evaluate --help` lists them."
            )

    @property
    def start_is_shared(self) -> bool:
        """Whether all trials begin with one model, and score it alike."""
        return all(matches(each.key, (*_KEEP_THE_LOSS, "beta", "loss_type")) for each in self.space)

    def values(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return deepcopy(self._common | {each.key: settings[each.name] for each in self.space})

    def job(self, settings: Mapping[str, Any], **overrides: Any) -> Job:
        self.shared.settings = {each.key: settings[each.name] for each in self.space}
        return make_job(self.values(settings), **overrides)

    def config(self, settings: Mapping[str, Any]) -> str:
        """The file for --config that repeats a trial."""
        values = self.values(settings)
        found = changed_values(values) | {each.key: values[each.key] for each in self.space}
        found |= {"env": self._environment} if self._environment else {}
        return yaml.safe_dump(without_secrets(found), sort_keys=False, allow_unicode=True)

    @phase("Checking the settings")
    def check(self) -> dict[str, Any]:
        """Prepare a job for each value. Returns what tells this sweep from another."""
        first = {each.name: each.values[0] for each in self.space}
        inputs, digest, self.look_rows = self._prepare(first)
        digests = [digest]
        for name, value in [(each.name, value) for each in self.space for value in each.values[1:]]:
            try:
                other, digest, _ = self._prepare(first | {name: value})
            except (ValueError, ImportError) as error:
                raise ConfigurationError(f"With {name}={value}: {error}") from error
            if [*other.splits.places[1]] != [*inputs.splits.places[1]]:
                raise ConfigurationError(
                    f"With {name}={value}, other rows are held out, so the trials can't be compared. "
                    "Name rows that suit every trial with --eval_data, or don't vary it."
                )
            digests.append(digest)
        ignored = ("verbose", *(each.key for each in self.space))
        job = {key: value for key, value in changed_values(self._common).items() if key not in ignored}
        vary = {each.name: {each.scale or "list": each.values} for each in self.space}
        data = hashlib.sha256("".join(digests).encode()).hexdigest()[:16]
        return json.loads(json.dumps(without_secrets(job) | {"vary": vary, "the data's fingerprint": data}))

    def _prepare(self, settings: Mapping[str, Any]) -> tuple[Inputs, str, int]:
        """Also gives the data's fingerprint, and as many held-out rows as cost little beside a trial."""
        job = self.job(settings)
        check_flags(args := job.args)
        inputs, summary = self.shared.read(job)
        ownership.check_inputs(job, self.folder, WRITTEN)
        with replacing(job, "metric", self.scored):
            check_metrics(job, inputs)
        footprint_of(job, inputs.config)  # PEFT checks the adapter's settings
        betas = args.adam_beta1, args.adam_beta2
        torch.optim.Adam([torch.zeros(1)], betas=betas, eps=args.adam_epsilon, weight_decay=args.weight_decay)
        try:
            Trainer.get_optimizer_cls_and_kwargs(args)
        except ValueError as error:
            if "install" in str(error):  # any other may only lack the model
                raise
        in_step = args.per_device_train_batch_size * args.gradient_accumulation_steps
        if in_step < 1:
            raise ConfigurationError("A step would have no rows. Raise the batch size and the accumulation to 1.")
        rows = (
            args.max_steps * in_step
            if args.max_steps > 0
            else args.num_train_epochs * (summary.batched if summary else 0)
        )
        digest = repr((summary and summary.digest, [*islice(inputs.splits.held_out, 1000)]))
        least = _LEAST_FOR_TOKENS if job.method.is_supervised and not self.scored else _LEAST_LOOK_ROWS
        return inputs, digest, max(least, int(rows // _ROWS_PER_LOOK_ROW))

    def _settle_common(self) -> None:
        values = self._common
        if values["push_to_hub"] or values["report_to"] not in ("none", ["none"], [], None):
            say("Trials upload nothing and report to no tracker, so --push_to_hub and --report_to are left out.")
        values |= {"push_to_hub": False, "report_to": "none", "output_dir": None, "resume_from_checkpoint": None}
        values.pop("overwrite", None)
        if not (values.get("eval_data") or values.get("eval_fraction")) and values["eval_strategy"] == "no":
            if "eval_fraction" in values or values["dataset_streaming"] or values["streaming"]:
                raise ConfigurationError("A sweep ranks its trials on held-out rows. Add --eval_data.")
            values["eval_fraction"] = _HELD_OUT
            say(f"{_HELD_OUT:.0%} of the rows are held out to rank the trials. For others, add --eval_data.")
        if any(each.key in ("seed", "data_seed") for each in self.space) and values.get("split_seed") is None:
            values["split_seed"] = values["data_seed"] or values["seed"]
        for key in ("dataset_name", "eval_data"):  # so that the config file works from any folder
            if names := values.get(key):
                values[key] = absolute_name(names) if isinstance(names, str) else [*map(absolute_name, names)]

    def _loss_problem(self) -> str | None:
        job = self.job({each.name: each.values[0] for each in self.space})
        if job.method.generates:
            return f"{job.method.name}'s loss is on each model's own completions, and says nothing of their quality"
        if getattr(job.args, "sync_ref_model", False):
            return "with --sync_ref_model, each has a reference of its own"
        for each in self.space:
            is_paired_by = job.method.least_rows > 1 and each.key == "per_device_train_batch_size"  # KTO's KL term
            if is_paired_by or not matches(each.key, (*_KEEP_THE_LOSS, *_PRECISION)):
                return f"{each.name} may change what that loss measures"
        return None
