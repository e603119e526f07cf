"""`aotpress.estimate`: a dry run of a request tells whether it will run compiled, and how long it takes."""
