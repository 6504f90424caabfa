"""Python runs this as it starts, if this folder is on PYTHONPATH. So child processes inherit the simulated GPU."""

from trainboost_devtools.pretend_gpu import install

install()
