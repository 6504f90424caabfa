"""What plugin authors share. These modules import torch, so `import trainboost` leaves them alone."""
