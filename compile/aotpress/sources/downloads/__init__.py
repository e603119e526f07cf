"""Which of a repo's files a model needs, and room for them on the disk."""
