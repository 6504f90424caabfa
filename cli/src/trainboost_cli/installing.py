"""The line that installs trainboost's packages from their own index, in the variant that suits this torch."""

import os
from collections.abc import Sequence

INDEX_VARIABLE = "TRAINBOOST_INDEX"
CUDA_VERSIONS = ((12, 6), (12, 8), (13, 0))


def variant_for(cuda: str | None) -> str:
    """The newest of torch's major CUDA version that is no newer than it, so that a driver that runs torch runs it."""
    version = tuple(map(int, cuda.split(".")[:2])) if cuda else (0, 0)
    fitting = [each for each in CUDA_VERSIONS if each[0] == version[0] and each <= version]
    return "cu{}{}".format(*fitting[-1]) if fitting else "cpu"


def install_line(packages: Sequence[str], cuda: str | None) -> str:
    """Ours come from our index alone, so that no stranger's package of the same name can. Then what they need."""
    index, names = os.environ.get(INDEX_VARIABLE, f"${INDEX_VARIABLE}").rstrip("/"), " ".join(packages)
    return f'pip install --no-deps --index-url "{index}/{variant_for(cuda)}" {names} && pip install {names}'
