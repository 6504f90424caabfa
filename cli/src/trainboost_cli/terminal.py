"""What reaches the terminal: a run's messages, but no escape codes, secrets or, unless asked for, libraries' logs."""

import logging
import os
import re
import sys
import warnings

from trainboost_cli.credentials import hide_secrets

# Control characters but tab and newline, and those that reorder what is shown.
_CONTROL_CHARACTERS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def quiet_bitsandbytes(is_quiet: bool) -> None:
    """PEFT imports it for any adapter, and it then warns of kernels that no trainboost run uses."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR if is_quiet else logging.NOTSET)


def show_library_bars(is_shown: bool) -> None:
    """Show or hide the progress bars of tokenising, loading and saving. Downloads keep theirs."""
    import datasets
    from transformers.utils import logging

    if "HF_DATASETS_DISABLE_PROGRESS_BARS" not in os.environ:
        (datasets.enable_progress_bars if is_shown else datasets.disable_progress_bars)()
    if not is_shown:
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")  # PEFT's, at every save
    logging.set_tqdm_hook(None if is_shown else lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))


def say(text: str | None) -> None:
    """Print a run's message, if there is one, above the progress bar. Only a machine's first rank prints."""
    from accelerate import PartialState
    from tqdm import tqdm

    if text and PartialState().is_local_main_process:
        tqdm.write(printable(text))
        sys.stdout.flush()


def show(text: str, end: str = "\n") -> None:
    """Print a model's text at once, with control characters escaped unless the output is a pipe."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def note(text: str) -> None:
    """Print on standard error, so that a pipe gets the answers alone."""
    print(text, file=sys.stderr)


def printable(text: object) -> str:
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], hide_secrets(str(text)))
