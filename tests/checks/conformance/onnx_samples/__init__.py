"""The models of `onnx_models.py`. `inputs(0)` and `inputs(1)` give the two sets of inputs of each."""
