"""What an inference Space needs. It runs on Python 3.10, and imports neither gradio nor diffusers."""
