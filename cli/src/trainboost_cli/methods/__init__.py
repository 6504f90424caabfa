"""One module for each training method."""
