"""Each op: its public function, PyTorch reference, shape function and gradient."""
