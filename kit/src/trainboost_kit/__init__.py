"""What trainboost's plugins and its command share."""
