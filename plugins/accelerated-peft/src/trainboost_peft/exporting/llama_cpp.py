"""llama.cpp's programs, from the PATH. Importing this imports no library."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import IO, Any

from trainboost import TrainboostError
from trainboost_kit.host.progress import phase

INSTALL = "conda install -c conda-forge llama.cpp"
QUANT_TYPES = ["Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS"]
QUANT_TYPES += ["Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"]
"""What llama-quantize makes with no calibration."""

_HOST, _TIMEOUT = "127.0.0.1", 1800  # seconds, for a large file on a slow disk
# On the CPU and in float32, so that only the file's own rounding shows.
_EXACT = ("--n-gpu-layers", "0", "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")


def is_installed(program: str) -> bool:
    return shutil.which(f"llama-{program}") is not None


def quantize(source: Path, target: Path, kind: str) -> None:
    with phase(f"Quantising to {kind} in llama.cpp"), _running("quantize", source, target, kind) as (process, log):
        if process.wait():
            raise TrainboostError(
                f"llama-quantize failed: {_error_line(log)}. Choose another --quant, or free some disk."
            )


class Server:
    def __init__(self, port: int, key: str) -> None:
        self._port, self._headers = port, {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        self._last: list[int] = []

    def next_token(self, tokens: list[int], **more: Any) -> Any:
        """A recurrent layer's state can't be rewound, so the cache serves only a text that extends the last one."""
        extends, self._last = tokens[:-1] == self._last, tokens
        return self.ask("/completion", prompt=tokens, n_predict=1, temperature=0, cache_prompt=extends, **more)

    def ask(self, path: str, **request: Any) -> Any:
        with closing(HTTPConnection(_HOST, self._port, timeout=_TIMEOUT)) as connection:
            connection.request(
                "POST" if request else "GET", path, json.dumps(request) if request else None, self._headers
            )
            response = connection.getresponse()
            answer = json.loads(response.read().decode(errors="replace"))
        if response.status != 200:
            raise HTTPException(answer.get("error", {}).get("message", response.reason))
        return answer


@contextmanager
def serving(model: Path, context: int, more: Sequence[object] = ()) -> Iterator[Server]:
    """On loopback, with a key that only this process knows."""
    with socket.create_server((_HOST, 0)) as free:
        port, key = free.getsockname()[1], secrets.token_hex()
    flags = "--model", model, "--host", _HOST, "--port", port, "--ctx-size", context, "--parallel", 1, "--jinja"
    server, deadline = Server(port, key), time.monotonic() + _TIMEOUT
    running = _running("server", *flags, "--no-warmup", *_EXACT, *more, LLAMA_API_KEY=key)
    with phase(f"Checking {model.name} in llama.cpp"), running as (process, log):
        while not _is_ready(server):
            if process.poll() is not None or time.monotonic() > deadline:
                raise TrainboostError(
                    f"llama.cpp doesn't load the file, so nothing was saved: {_error_line(log)}. "
                    "If it is older than this kind of model, upgrade it."
                )
            time.sleep(0.05)
        try:
            yield server
        except (HTTPException, OSError) as error:
            cause = error if type(error) is HTTPException else _error_line(log)
            raise TrainboostError(f"llama.cpp fails on the file, so nothing was saved: {cause}. Upgrade it.") from None


def _is_ready(server: Server) -> bool:
    with suppress(HTTPException, OSError, ValueError):
        return server.ask("/health")["status"] == "ok"
    return False


@contextmanager
def _running(program: str, *arguments: object, **variables: str) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    # LLAMA_* variables set flags, which would change what is checked.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")} | variables
    command = [f"llama-{program}", *map(str, arguments)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            yield process, log
        finally:
            process.kill()


def _error_line(log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines() or ["it gave no reason"]
    causes = (line for line in lines if any(word in line for word in ("error", "failed to", "GGML_ASSERT")))
    return next(causes, lines[-1]).strip().rstrip(".")[-300:]
