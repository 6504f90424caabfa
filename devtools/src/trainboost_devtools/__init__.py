"""What developers of trainboost need, and its users do not: a simulated GPU, gpu-check and the compile checks."""
