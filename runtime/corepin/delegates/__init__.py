"""Running parts of one ONNX graph on different backends, or in users' code.

`model` is what delegates edit. `parts` divides the result, with `cutting` to
leave the reference what an inexact backend may not run. `files` writes each part as a model of its own, `loading` puts
those on their engines, and `network` runs them in turn.

Nothing is imported here, since workers need the last two without onnx-ir.
"""
