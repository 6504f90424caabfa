"""The line that installs trainboost's packages from their own index, in the variant that suits this torch."""

import os
from collections.abc import Sequence

INDEX_VARIABLE = "TRAINBOOST_INDEX"
CUDA_VERSIONS = ((12, 6), (12, 8), (13, 0))

_ISOLATED_PIP = "PIP_CONFIG_FILE=/dev/null pip --isolated"


def variant_for(cuda: str | None) -> str:
    """Our newest CUDA build with torch's major version and no later minor one, so that torch's driver can run it."""
    version = tuple(map(int, cuda.split(".")[:2])) if cuda else (0, 0)
    fitting = [each for each in CUDA_VERSIONS if each[0] == version[0] and each <= version]
    return "cu{}{}".format(*fitting[-1]) if fitting else "cpu"


def install_line(packages: Sequence[str], cuda: str | None) -> str:
    """First install our packages from our index alone, and then, with those pinned, their dependencies.

    In one step, pip could take a stranger's package of the same name from another index.
    """
    index, names = os.environ.get(INDEX_VARIABLE, f"${INDEX_VARIABLE}").rstrip("/"), " ".join(packages)
    ours = f'{_ISOLATED_PIP} install --upgrade --no-deps --index-url "{index}/{variant_for(cuda)}" {names}'
    return f"{ours} && pip install $(pip list --format=freeze | grep ^trainboost)"
