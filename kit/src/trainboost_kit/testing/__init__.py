"""Test aids that every plugin shares. None needs pytest, a GPU or the network."""
