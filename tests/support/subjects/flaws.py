"""A compiler that makes a mistake, for the gate to find."""

from aotpress.compiler.export import module as export


def miscompile(monkeypatch, flaw):
    """From now on a graph gives what `flaw` makes of its outputs."""

    def split_output(result):
        layout, tensors = original(result)
        return layout, dict(zip(tensors, flaw(*tensors.values()), strict=True))

    original = export.split_output
    monkeypatch.setattr(export, "split_output", split_output)
