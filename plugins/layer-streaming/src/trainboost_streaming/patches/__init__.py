"""What turns a transformers model into a streamed one."""
