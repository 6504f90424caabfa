"""What the user is shown: the data summary, and the page with its charts."""
